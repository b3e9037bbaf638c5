"""A photo's aligned crop, or the reason why it has none."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..data.photos.images import CorruptImage, warped
from ..data.photos.template import fit, similarity
from ..detect.detector import Detector
from ..detect.stream import PhotoFile, each_photo
from .main_face import MainFace, all_faces, main_faces
from .quality import NOT_UPRIGHT, UNSURE

MIN_FIT = 0.35
SURE_ENOUGH = 0.75  # of the score that a detector gives clear faces. Most false detections stay below it
UNREADABLE, NO_FACE, TOO_SMALL = "unreadable", "no face", "too small"


class Skip(NamedTuple):
    reason: str
    detail: str

    def __str__(self) -> str:
        return ": ".join(filter(None, self))


class Portrait(NamedTuple):
    crop: np.ndarray
    face: MainFace


def doubt_about(face: MainFace, detector: Detector | None) -> int:
    """Return why a detection cannot carry a verdict, as an index into the `CAUSES` of poor quality, or 0."""
    if detector and face.score < SURE_ENOUGH * detector.proposer.sure_score:
        return UNSURE
    return NOT_UPRIGHT if face.doubtful else 0


def crop_at(photo: np.ndarray, landmarks: np.ndarray, side: int, min_face: float) -> np.ndarray | Skip:
    if fit(landmarks) < MIN_FIT:
        return Skip(NO_FACE, "its landmarks do not form a face")
    matrix, (x, y) = similarity(landmarks, side), landmarks.sum(0) / 5
    if not (0 <= x <= photo.shape[1] and 0 <= y <= photo.shape[0]):
        return Skip(NO_FACE, "its landmarks lie outside the photo")
    if (span := side / np.hypot(*matrix[0, :2])) < min_face:
        return Skip(TOO_SMALL, f"the face spans {int(span)} pixels, under the {min_face:g} of --min-face")
    return warped(photo, matrix, side)


def crop_photos(
    detector: Detector, photos: Sequence[np.ndarray], side: int, min_face: float = 0
) -> list[Portrait | Skip]:
    """Return the upright crop of each photo's main face, or why it has none."""
    return list(map(partial(_portrait, side=side, min_face=min_face), photos, main_faces(detector, photos)))


def crop_all(detector: Detector, photo: np.ndarray, side: int) -> list[Portrait] | Skip:
    """Return the upright crop of every face of a photo, the main one first."""
    if isinstance(faces := all_faces(detector, photo), str):
        return Skip(NO_FACE, faces)
    found = [_portrait(photo, face, side, 0) for face in faces]
    portraits = [each for each in found if isinstance(each, Portrait)]
    return found[0] if not portraits and isinstance(found[0], Skip) else portraits


def crop_files(
    detector: Detector, files: Iterable[PhotoFile], side: int, min_face: float = 0
) -> Iterator[Portrait | Skip]:
    for found in each_photo(lambda photos: crop_photos(detector, photos, side, min_face), files):
        yield Skip(UNREADABLE, str(found)) if isinstance(found, CorruptImage) else found


def _portrait(photo: np.ndarray, face: MainFace | str, side: int, min_face: float) -> Portrait | Skip:
    if isinstance(face, str):
        return Skip(NO_FACE, face)
    crop = crop_at(photo, face.landmarks, side, min_face)
    return crop if isinstance(crop, Skip) else Portrait(crop, face)
