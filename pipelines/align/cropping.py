"""One photo's aligned crop: whose face it shows, and why it may give none."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.images import BrokenImage, shrunk, warped
from ..data.template import fit, similarity
from ..detect.detector import Detector
from ..detect.faces import Faces
from ..detect.stream import look
from ..evaluate.average_precision import pixel_iou

LEAST_FIT = 0.35
OFF_CENTRE = 6.0  # halfway to an edge, a face must be 1.5 times as large to win
BLURRED_FACE, CLOSE_FACE = 48, 80  # sides in the detector's view: too few for landmarks, and plenty
UNREADABLE, NO_FACE, TOO_SMALL = "unreadable", "no face", "too small"


class Skip(NamedTuple):
    reason: str
    detail: str


def crop_at(photo: np.ndarray, landmarks: np.ndarray, side: int, min_face: float) -> np.ndarray | Skip:
    if fit(landmarks) < LEAST_FIT:
        return Skip(NO_FACE, "its landmarks do not form a face")
    matrix, (x, y) = similarity(landmarks, side), landmarks.sum(0) / 5
    if not (0 <= x <= photo.shape[1] and 0 <= y <= photo.shape[0]):
        return Skip(NO_FACE, "its landmarks lie outside the photo")
    if (span := side / np.hypot(*matrix[0, :2])) < min_face:
        return Skip(TOO_SMALL, f"the face spans {int(span)} pixels, under the {min_face:g} of --min-face")
    return warped(photo, matrix, side)


def crop_subjects(
    detector: Detector, paths: Iterable[Path | bytes], side: int, min_face: float
) -> Iterator[np.ndarray | Skip]:
    for seen in look(detector, paths):
        if isinstance(seen, BrokenImage):
            yield Skip(UNREADABLE, str(seen))
        elif len(seen[1].scores):
            yield crop_at(seen[0], subject_landmarks(detector, *seen), side, min_face)
        else:
            yield Skip(NO_FACE, f"none reaches the score {detector.min_score:g}")


def subject(faces: Faces, height: int, width: int) -> int:
    """The face that the photo is of: large, central and certain."""
    offsets = (faces.boxes[:, :2] + faces.boxes[:, 2:]) / 2 / (width, height) - 0.5
    return int((faces.sides * faces.scores * np.exp(-OFF_CENTRE * (offsets**2).sum(1))).argmax())


def subject_landmarks(detector: Detector, photo: np.ndarray, faces: Faces) -> np.ndarray:
    """A small face in a large photo has lost its detail in the detector's view, and gets a closer look."""
    chosen = subject(faces, *photo.shape[:2])
    box, side = faces.boxes[chosen], faces.sides[chosen]
    in_view = side * detector.side / max(photo.shape[:2])
    if detector.landmarker or in_view >= min(BLURRED_FACE, side / 1.5):
        return faces.landmarks[chosen]
    centre = (box[:2] + box[2:]) / 2
    (left, top), (right, bottom) = (np.maximum(centre + reach, 0).astype(int) for reach in (-side, side))
    if not (window := photo[top:bottom, left:right]).size:
        return faces.landmarks[chosen]
    view = shrunk(window, CLOSE_FACE / side)
    close = detector.detect([view])[0].scaled(np.divide(window.shape[1::-1], view.shape[1::-1]))
    same = pixel_iou(close.boxes + np.tile((left, top), 2), box[None])[:, 0] > 0.5
    return close.landmarks[same.argmax()] + (left, top) if same.any() else faces.landmarks[chosen]
