import itertools

import cv2
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.transform import SimilarityTransform

from support.photos import TEMPLATE, scene
from svface.pipelines.data.photos.images import decode_image
from svface.pipelines.data.photos.template import similarity
from svface.pipelines.detect.choice import DetectorChoice
from svface.pipelines.detect.export import export_detector
from svface.pipelines.detect.faces import Faces
from svface.pipelines.detect.opening import open_detector
from svface.pipelines.inference.cropping import (
    Skip,
    crop_at,
    crop_files,
    crop_photos,
)
from svface.pipelines.inference.main_face import main_faces, prominence


def gap(image, other):
    return np.abs(image.astype(float) - other).mean()


@pytest.mark.quick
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


@pytest.mark.quick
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
def test_the_main_face_is_large_and_central(centre_and_side, other):
    boxes = np.array(
        [(x - side / 2, y - side / 2, x + side / 2, y + side / 2) for x, y, side in (other, centre_and_side)]
    )
    assert prominence(Faces(boxes, np.array([0.9, 0.8]), np.zeros((2, 5, 2))), 200, 200).argmax() == 1


def test_a_second_pass_improves_a_small_face_in_a_large_photo():
    detector, errors = open_detector(DetectorChoice(min_score=0.2)), []
    for seed in range(8):
        small = scene((150, 150, 1.3), height=300, width=300, seed=seed)[0]
        large = np.pad(small, ((200, 100), (1900, 1000), (0, 0)), "edge")
        best, rough = detector.detect([small, large])
        found = rough.landmarks[0], main_faces(detector, [large])[0].landmarks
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
    crops = dict(zip((path.name for path in paths), crop_files(open_detector(), paths, 112, 20), strict=True))
    grey = {name: cv2.blur(crop @ (0.299, 0.587, 0.114), (5, 5)) for name, (crop, _) in crops.items()}
    assert len(grey) == 14
    for name, crop in grey.items():
        assert np.corrcoef(crop.ravel(), grey["plain.jpg"].ravel())[0, 1] > 0.93, name


def first_photos(real_data):
    """One of each person, with its published landmarks."""
    for row in (real_data / "lfw" / "photos_landmarks.txt").read_text().splitlines()[::8]:
        name, *numbers = row.split()
        photo = decode_image((real_data / "lfw" / "photos" / name).read_bytes())
        yield photo, np.array(numbers, float).reshape(5, 2)


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_a_turned_photo_gives_its_upright_crop(real_data, quarters):
    detector, photos = open_detector(), [photo[:, 10:] for photo, _ in first_photos(real_data)]
    turned = crop_photos(detector, [np.rot90(photo, quarters) for photo in photos], 112)
    pairs = [
        pair
        for pair in zip(crop_photos(detector, photos, 112), turned, strict=True)
        if not isinstance(pair[1], Skip)
    ]
    assert len(pairs) >= 39
    for upright, found in pairs:
        assert (upright.face.turn, found.face.turn) == (0, 90 * quarters)
        assert gap(found.crop, upright.crop) < 0.1 and found.face.faces == upright.face.faces
        assert (found.face.box[:2] < found.face.landmarks[2]).all() and (
            found.face.landmarks[2] < found.face.box[2:]
        ).all()


def test_another_detectors_file_with_a_fixed_size_finds_the_turn_too(real_data, tmp_path):
    export_detector("default", tmp_path / "own.onnx")
    model = onnx.load(tmp_path / "own.onnx")
    height, width = model.graph.input[0].type.tensor_type.shape.dim[2:]
    height.dim_value, width.dim_value = 160, 192  # smaller than a close-up
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "foreign.onnx")
    photos = [np.rot90(photo, at) for at, (photo, _) in zip(range(4), first_photos(real_data), strict=False)]
    found = crop_photos(open_detector(str(tmp_path / "foreign.onnx")), photos, 112)
    assert [each.face.turn for each in found] == [0, 90, 180, 270]


def test_faces_that_overflow_their_photo_are_found_with_their_landmarks(real_data):
    photos, marked = zip(*first_photos(real_data), strict=True)
    tight = [
        cv2.resize(photo[85:175, 85:165], None, fx=2.8, fy=2.8, interpolation=cv2.INTER_CUBIC)
        for photo in photos
    ]
    detector = open_detector()
    first = [faces.landmarks[0] for faces in detector.detect(tight)]
    second = [found.face.landmarks for found in crop_photos(detector, tight, 112)]
    between_eyes = np.linalg.norm(np.array(marked)[:, 0] - np.array(marked)[:, 1], axis=1)
    rough, close = (
        np.linalg.norm(np.array([first, second]) / 2.8 + 85 - marked, axis=3).mean(2) / between_eyes
    )
    assert close.max() < 0.2 and close.mean() < 0.8 * rough.mean()


@pytest.mark.quick
def test_blank_photos_of_any_shape_give_no_crop():
    rng = np.random.default_rng(1)
    photos = [np.full((*rng.integers(40, 400, 2), 3), rng.integers(0, 256, 3), np.uint8) for _ in range(60)]
    assert all(isinstance(each, Skip) for each in crop_photos(open_detector(), photos, 112))


def test_a_weak_upright_face_does_not_hide_a_clear_one_on_its_side(real_data):
    detector, photos = open_detector(), [photo for photo, _ in first_photos(real_data)][:8]
    outcomes = []
    for main, bystander in itertools.pairwise(photos):
        photo = np.rot90(main, 2).copy()
        photo[:20, :16] = cv2.resize(bystander[60:200, 70:180], (16, 20), interpolation=cv2.INTER_AREA)
        scores = detector.detect([photo])[0].scores
        if len(scores) and scores.max() < 0.7:
            outcomes.append(crop_photos(detector, [photo], 112)[0].face)
    assert any(face.turn == 180 for face in outcomes)
    assert all(face.turn == 180 or face.doubtful for face in outcomes)


@pytest.mark.quick
def test_a_photos_crop_does_not_depend_on_its_batch():
    detector, face = open_detector(), scene((80, 80, 1))[0]
    photos = [np.rot90(face), np.zeros((1, 1, 3), np.uint8), face, face[40:130, 40:120], np.rot90(face, 2)]
    for photo, together in zip(photos, crop_photos(detector, photos, 112), strict=True):
        (alone,) = crop_photos(detector, [photo], 112)
        assert np.array_equal(together[0], alone[0])
    assert crop_photos(detector, [], 112) == []
