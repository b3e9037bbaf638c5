import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from support.photos import TEMPLATE
from svface.pipelines.data.loading.order import uniforms
from svface.pipelines.detect.training.config import PhotoSettings
from svface.pipelines.detect.training.crops import mosaic
from svface.pipelines.detect.training.occlusion import occlude
from svface.pipelines.detect.training.photos import Photos
from svface.pipelines.detect.training.rng import NUMBERS_PER_CROP, Rng

pytestmark = pytest.mark.quick
BOX = np.array([18.0, 10, 94, 112])  # around TEMPLATE


def rngs(count, seed=0):
    return [Rng(numbers) for numbers in uniforms(seed, np.arange(count), NUMBERS_PER_CROP).T]


@pytest.fixture(scope="module")
def crops_with(tmp_path_factory):
    labels, (y, x) = tmp_path_factory.mktemp("photos") / "label.txt", np.mgrid[:400, :500]
    labels.with_name("images").mkdir()
    gradient = np.dstack([60 + x // 3, 60 + y // 3, 250 - x // 3]).astype(np.uint8)
    Image.fromarray(gradient).save(labels.with_name("images") / "a.png")
    labels.write_text("# a.png\n200 150 76 102 220 192 0 256 192 0 238 212 0 224 232 0 252 232 0 1")
    photos = Photos(PhotoSettings(train=labels, holdout=0))

    def crops(count, **settings):
        return [mosaic(photos, rng, PhotoSettings(train=labels, crop=192, **settings)) for rng in rngs(count)]

    return crops


def test_by_default_the_crops_are_those_of_the_first_release(crops_with):
    crops = crops_with(6)
    assert [len(crop.boxes) for crop in crops] == [4, 4, 3, 1, 4, 3]
    assert [crop.boxes.sum() for crop in crops] == pytest.approx(
        [1304.4, 1724.3, 1077.7, 442.4, 1478.8, 934.8], abs=0.1
    )
    assert [crop.pixels.mean() for crop in crops] == pytest.approx(
        [119.3, 160.3, 154.8, 150.2, 125.6, 140.2], abs=0.3
    )


@pytest.mark.parametrize("is_tilted", [False, True])
def test_most_occluders_hide_the_mouth_and_leave_the_eyes(is_tilted):
    photo, box, points = np.full((240, 240, 3), (90, 20, 150), np.uint8), BOX + 60, TEMPLATE + 60
    if is_tilted:  # by 25 degrees
        cos, sin, centre = np.cos(0.44), np.sin(0.44), (box[:2] + box[2:]) / 2
        points = (points - centre) @ np.array([[cos, sin], [-sin, cos]]) + centre
    hidden = []
    for rng in rngs(200):
        occlude(pixels := photo.copy(), box, points, rng)
        changed = (pixels != photo).any(2)
        assert changed.any() and not changed[:40].any()
        hidden.append(changed[*points.astype(int).T[::-1]])
    left_eye, right_eye, nose, left_mouth, right_mouth = np.mean(hidden, 0)
    assert max(left_eye, right_eye) < 0.25 and min(nose, left_mouth, right_mouth) > 0.7


@given(st.integers(0, 10_000), st.floats(-200, 200), st.floats(-200, 200), st.booleans())
def test_a_face_may_lie_anywhere_and_have_degenerate_landmarks(seed, x, y, is_degenerate):
    photo, shift = np.zeros((64, 96, 3), np.uint8), np.array([x, y])
    occlude(photo, BOX + np.tile(shift, 2), TEMPLATE * (not is_degenerate) + shift, *rngs(1, seed))
    if is_degenerate or max(abs(x), abs(y)) > 190:
        assert not photo.any()


def test_tight_portraits_fill_their_picture(crops_with):
    def shares(crops):
        """Of the pixels that show a photo, those inside a face's box."""
        return [np.prod(c.boxes[:, 2:] - c.boxes[:, :2], 1).sum() / c.pixels.any(2).sum() for c in crops]

    assert np.median(shares(crops_with(40, tight=1))) > 0.6 > np.median(shares(crops_with(40)))


def test_some_tight_pictures_show_no_face(crops_with):
    whole = [
        crop for crop in crops_with(200, tight=1) if cv2.connectedComponents(crop.pixels[..., 2])[0] == 2
    ]
    assert 0.1 < np.mean([not len(crop.boxes) for crop in whole]) < 0.4


def test_rotated_portraits_are_background(crops_with):
    upright, rotated = (crops_with(40, tight=1, occluded=1, rotated=share) for share in (0, 1 - 1e-9))
    assert all(crop.pixels.any() for crop in rotated)
    assert sum(len(crop.boxes) for crop in upright) > 40 and not any(len(crop.boxes) for crop in rotated)


def test_occlusion_reaches_the_crops_and_keeps_their_labels(crops_with):
    plain, occluded = (crops_with(10, tight=1, occluded=share) for share in (1e-9, 1))
    for before, after in zip(plain, occluded, strict=True):
        assert np.array_equal(before.landmarks, after.landmarks) and (before.pixels != after.pixels).any()
