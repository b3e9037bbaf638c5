"""The face that a photo is of."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..data.images import shrunk
from ..detect.detector import Detector
from ..detect.faces import Faces
from ..evaluate.average_precision import pixel_iou

OFF_CENTRE = 6.0  # halfway to an edge, a face must be 1.5 times as large to win
BLURRED_FACE, CLOSE_FACE = 48, 80  # sides in the detector's view: too few for landmarks, and plenty


class MainFace(NamedTuple):
    box: np.ndarray
    """x1, y1, x2, y2 in the pixels of the photo as it was given."""
    score: float
    landmarks: np.ndarray
    faces: int
    """How many faces the photo shows."""
    turn: int
    """The degrees clockwise that turn the photo upright: 0, 90, 180 or 270."""


def main_faces(detector: Detector, photos: Sequence[np.ndarray]) -> list[MainFace | str]:
    """Each photo's main face, or why it has none."""
    found: list[MainFace | str] = []
    for photo, faces in zip(photos, detector.detect(photos), strict=True):
        if not len(faces.scores):
            found.append(f"none reaches the score {detector.min_score:g}")
            continue
        chosen, landmarks = subject(faces, *photo.shape[:2]), subject_landmarks(detector, photo, faces)
        found.append(
            MainFace(faces.boxes[chosen], float(faces.scores[chosen]), landmarks, len(faces.scores), 0)
        )
    return found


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
