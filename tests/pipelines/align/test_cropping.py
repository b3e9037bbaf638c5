import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.transform import SimilarityTransform

from support.photos import TEMPLATE, scene
from svface.pipelines.align.cropping import crop_at, crop_subjects, subject, subject_landmarks
from svface.pipelines.data.images import decode_image
from svface.pipelines.data.template import similarity
from svface.pipelines.detect.choice import DetectorChoice
from svface.pipelines.detect.faces import Faces
from svface.pipelines.detect.opening import open_detector


def gap(image, other):
    return np.abs(image.astype(float) - other).mean()


@given(st.integers(0, 10_000), st.sampled_from([112, 120]))
def test_the_similarity_equals_scikit_images(seed, side):
    rng = np.random.default_rng(seed)
    moved = SimilarityTransform(scale=rng.uniform(0.2, 20), rotation=rng.uniform(-3, 3), translation=(90, -9))
    points = moved(TEMPLATE + rng.normal(0, 4, (5, 2)))
    expected = SimilarityTransform.from_estimate(points, TEMPLATE * side / 112).params[:2]
    np.testing.assert_allclose(similarity(points, side), expected, atol=1e-8)


@pytest.mark.parametrize("zoom", [1, 1.3, 3, 9.7])
def test_a_large_photo_is_averaged_and_stays_in_place(zoom):
    side = round(140 * zoom)
    x, y = np.meshgrid(np.arange(side), np.arange(side))
    photo = np.dstack([x / zoom, y / zoom, 255 * (x % 2)]).round().astype(np.uint8)
    crop = crop_at(photo, (TEMPLATE + 10) * zoom, 112, 0).astype(float)
    place = np.dstack(np.meshgrid(np.arange(112), np.arange(112))) + 10
    assert np.abs(crop[..., :2] - place).max() <= 1 and abs((crop[..., :2] - place).mean()) < 0.15
    assert zoom < 3 or crop[..., 2].std() < 45  # sampled, the stripes would keep a deviation of 70 to 127


@pytest.mark.parametrize(
    ("points", "reason", "detail"),
    [
        (np.full((5, 2), -1.0), "no face", "do not form a face"),
        (TEMPLATE[[1, 0, 2, 4, 3]], "no face", "do not form a face"),
        (TEMPLATE + 500, "no face", "outside the photo"),
        (TEMPLATE / 7.9, "too small", "spans 14 pixels"),
    ],
)
def test_unusable_landmarks_give_a_reason(points, reason, detail):
    skip = crop_at(np.zeros((200, 200, 3), np.uint8), points, 112, 20)
    assert skip.reason == reason and detail in skip.detail


@pytest.mark.parametrize(
    ("centre_and_side", "other"),
    [((100, 100, 80), (20, 100, 100)), ((60, 100, 90), (100, 100, 20)), ((100, 90, 50), (150, 90, 50))],
)
def test_the_subject_is_large_and_central(centre_and_side, other):
    boxes = np.array(
        [(x - side / 2, y - side / 2, x + side / 2, y + side / 2) for x, y, side in (other, centre_and_side)]
    )
    assert subject(Faces(boxes, np.array([0.9, 0.8]), np.zeros((2, 5, 2))), 200, 200) == 1


def test_a_closer_look_improves_a_small_face_in_a_large_photo():
    detector, errors = open_detector(DetectorChoice(min_score=0.2)), []
    for seed in range(8):
        small = scene((150, 150, 1.3), height=300, width=300, seed=seed)[0]
        large = np.pad(small, ((200, 100), (1900, 1000), (0, 0)), "edge")
        best, rough = detector.detect([small, large])
        found = rough.landmarks[0], subject_landmarks(detector, large, rough)
        errors.append(np.abs(found - best.landmarks[0] - (1900, 200)).mean((1, 2)))
    rough, close = np.mean(errors, 0)
    assert close < 0.7 * rough


def test_given_landmarks_give_the_published_crops(real_data):
    lfw = real_data / "lfw"
    for row in (lfw / "photos_landmarks.txt").read_text().splitlines()[::8]:
        name, *numbers = row.split()
        photo, published = (decode_image((lfw / folder / name).read_bytes()) for folder in ("photos", "test"))
        assert gap(crop_at(photo, np.array(numbers, float).reshape(5, 2), 112, 0), published) < 3.5


def test_every_way_to_store_a_photo_gives_the_same_face(real_data):
    paths = sorted((real_data / "formats" / "images" / "readable").iterdir())
    crops = dict(
        zip((path.name for path in paths), crop_subjects(open_detector(), paths, 112, 20), strict=True)
    )
    grey = {name: cv2.blur(crop @ (0.299, 0.587, 0.114), (5, 5)) for name, crop in crops.items()}
    assert len(grey) == 14
    for name, crop in grey.items():
        assert np.corrcoef(crop.ravel(), grey["plain.jpg"].ravel())[0, 1] > 0.93, name
