from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from svface.pipelines.detect.metrics.average_precision import Scored, precision_and_recall
from svface.pipelines.detect.metrics.landmark_error import landmark_error
from svface.pipelines.detect.metrics.wider import SUBSETS, read_ground_truth
from svface.pipelines.runtime.errors import InputError


def by_counting_pixels(photos):
    """The protocol, a threshold and a detection at a time, with boxes as sets of pixels."""

    def pixels(box):
        return {(x, y) for x in range(box[0], box[2] + 1) for y in range(box[1], box[3] + 1)}

    scores, judged = [score for photo in photos for score in photo.scores], []
    for number, photo in enumerate(photos):
        for box, score in zip(map(pixels, photo.boxes), photo.scores, strict=True):
            overlaps = [len(box & true) / len(box | true) for true in map(pixels, photo.true_boxes)]
            face = overlaps.index(max(overlaps)) if max(overlaps, default=0) >= 0.5 else None
            if face is None or photo.counted[face]:
                span = max(scores) - min(scores)
                judged.append(
                    ((score - min(scores)) / span if span else 1, None if face is None else (number, face))
                )
    points, faces = [], max(sum(photo.counted.sum() for photo in photos), 1)
    for step in range(1, 1001):
        kept = [face for score, face in judged if score >= 1 - step / 1000]
        found = len(set(kept) - {None})
        points.append((found / faces, found / max(len(kept), 1)))
    levels = sorted({0, *(recall for recall, _ in points)})
    return sum((high - low) * max(p for r, p in points if r >= high) for low, high in pairwise(levels))


@pytest.mark.quick
@given(st.integers(0, 10_000))
def test_average_precision_equals_the_protocol_by_brute_force(seed):
    rng = np.random.default_rng(seed)

    def boxes():
        corner = rng.integers(0, 4, (rng.integers(0, 6), 2))
        return np.hstack([corner, corner + rng.integers(3, 6, corner.shape)])

    pairs = [(boxes(), boxes()) for _ in range(3)]
    photos = [
        Scored(found, rng.integers(1, 6, len(found)) / 7, true, rng.random(len(true)) < 0.7)
        for found, true in pairs
    ]
    assert precision_and_recall(photos).average_precision == pytest.approx(by_counting_pixels(photos))


def test_wider_faces_ground_truth_gives_the_figures_of_the_usual_scorer(real_data):
    """Pytorch_Retinaface's scorer gave these, for boxes that are shifted and scored by their number."""
    photos, first, found = read_ground_truth(real_data / "wider" / "ground_truth"), 0, []
    assert (len(photos), photos[0].path) == (3226, "0--Parade/0_Parade_marchingband_1_465.jpg")
    for photo in photos:
        number, first = np.arange(first, first + len(photo.boxes)), first + len(photo.boxes)
        shift = number % 5 * (photo.boxes[:, 2] - photo.boxes[:, 0]) / 8
        found.append((photo.boxes + shift[:, None] * (1, 0, 1, 0), (number % 98 + 1) / 100))
    for subset, expected in zip(SUBSETS, (0.142944, 0.219104, 0.357740), strict=True):
        scored = [
            Scored(*faces, true.boxes, true.counted[subset])
            for faces, true in zip(found, photos, strict=True)
        ]
        assert precision_and_recall(scored).average_precision == pytest.approx(expected, abs=1e-6)


@pytest.mark.quick
def test_another_folder_is_explained(tmp_path):
    (tmp_path / "wider_face_val.mat").write_text("<html>")
    with pytest.raises(InputError, match=r"wider_face_val\.mat: cannot be read"):
        read_ground_truth(tmp_path)


def test_landmark_error_by_hand():
    true = np.tile([[0.0, 0], [50, 0], [25, 20], [5, 40], [45, 40]], (5, 1, 1))
    found = true + np.reshape([0, 1, 3, np.nan, 1], (5, 1, 1)) * (1.2, 1.6)
    true[4] = np.nan
    error = landmark_error(found, true, np.tile([0, 0, 50, 200], (5, 1)))
    assert (error.faces, error.missed, error.unlabelled) == (3, 1, 1)
    assert (error.mean, error.median, error.failures) == pytest.approx((0.16 / 3, 0.04, 1 / 3))
    assert error.mean_by_box == pytest.approx(0.08 / 3)
