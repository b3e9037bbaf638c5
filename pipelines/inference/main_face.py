"""A photo's main face, with its orientation and its landmarks.

Photos are detected, checked and refined in batches. Only one that may not be upright is searched alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import cv2
import numpy as np

from ..data.photos.template import fit, similarity
from ..detect.close_ups import CloseUp, Layout, View
from ..detect.detector import Detector
from ..detect.faces import Faces

OFF_CENTRE = 6.0  # halfway to an edge, a face must be 1.5 times as large to win
RIVAL = 0.6  # of the main face's prominence. With such a second face, either may be the one that is meant
BLURRED_FACE = 48  # in the detector's input, a smaller face gives imprecise landmarks
TIGHT_FACE = 0.7  # of the photo's shorter side. Such a face scores highly any way up, and its landmarks stray
CHECK_IS_CHEAP = 400 * 400  # from this many input pixels, the orientation check adds little time
# This far below the detector's confident score, one of a few faces may be a false one, beside a missed one
# that lies on its side.
SUSPECT_SCORE, FEW_FACES = 0.15, 2

TURNS = 0, 90, 180, 270
ROTATIONS = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}
COARSE_SIDE = 256  # the input size for the other rotations of a photo that shows no sign of being rotated
MIRROR_PAIR = Layout(128, 88, (View(), View(mirrored=True)))
FOUR_ROTATIONS = Layout(64, 46, tuple(map(View, TURNS)))
FOUR_TILTS = Layout(96, 64, (View(), View(mirrored=True), View(20), View(-20, mirrored=True)))
# The rest is on the scale of `_evidence`. scripts/studies/main-face measures what these give.
JITTER_PENALTY = 2.0  # is subtracted where landmarks differ between views by the face's side
PLAINLY_UPRIGHT, SEEMS_UPRIGHT = 0.6, 0.3  # leads over the other three of FOUR_ROTATIONS
CLEAR_FACE = 1.0  # false detections stay below this, even in their best rotation
CLEAR_LEAD = 0.25  # of one rotation over another
# Most photos are upright, and a masked face found much the same any way up: an unclear rival needs more.
UNCLEAR_LEAD = 0.7


class MainFace(NamedTuple):
    """A face, with what was learnt about its photo."""

    box: np.ndarray
    """x1, y1, x2, y2 in the pixels of the photo as it was given."""
    score: float
    landmarks: np.ndarray
    faces: int
    """How many faces the photo shows."""
    turn: int
    """The clockwise rotation in degrees that makes the photo upright: 0, 90, 180 or 270."""
    doubtful: bool = False
    """The photo was taken as it is, although another rotation scored slightly higher."""
    contested: bool = False
    """Another face is nearly as large and central."""


class _Detected(NamedTuple):
    """The faces of a photo in one of its rotations."""

    photo: np.ndarray
    """The pixels, after the rotation."""
    faces: Faces
    """Its faces, the main one first."""
    turn: int = 0
    doubtful: bool = False

    @property
    def has_face(self) -> bool:
        return len(self.faces.scores) > 0

    @property
    def is_tight(self) -> bool:
        return bool(self.faces.sides[0] > TIGHT_FACE * min(self.photo.shape[:2]))

    def starting_with(self, face: int | np.integer) -> "_Detected":
        return self._replace(faces=self.faces.rows(np.roll(np.arange(len(self.faces.scores)), -face)))

    def close_up(self, layout: Layout, degrees: float = 0) -> CloseUp:
        return CloseUp(self.photo, self.faces.boxes[0], layout, degrees)


def main_faces(detector: Detector, photos: Sequence[np.ndarray]) -> list[MainFace | str]:
    """Return each photo's main face, or why it has none."""
    upright = list(_detect_upright(detector, photos))
    faces = _refined(detector, [each for each in upright if not isinstance(each, str)])
    return [each if isinstance(each, str) else next(faces) for each in upright]


def all_faces(detector: Detector, photo: np.ndarray) -> list[MainFace] | str:
    """Return every face of a photo, or why it has none. The main one is first, and decides the rotation."""
    (upright,) = _detect_upright(detector, [photo])
    if isinstance(upright, str):
        return upright
    return list(_refined(detector, list(map(upright.starting_with, range(len(upright.faces.scores))))))


def prominence(faces: Faces, height: int, width: int) -> np.ndarray:
    """Rate how large, central and confidently detected each face is. The highest is the main one."""
    offsets = (faces.boxes[:, :2] + faces.boxes[:, 2:]) / 2 / (width, height) - 0.5
    return faces.sides * faces.scores * np.exp(-OFF_CENTRE * (offsets**2).sum(1))


def _detect(detector: Detector, photos: Sequence[np.ndarray]) -> list[_Detected]:
    photos = list(map(np.ascontiguousarray, photos))
    return [
        each.starting_with(prominence(each.faces, *each.photo.shape[:2]).argmax()) if each.has_face else each
        for each in map(_Detected, photos, detector.detect(photos))
    ]


def _detect_upright(detector: Detector, photos: Sequence[np.ndarray]) -> Iterator[_Detected | str]:
    """Yield each photo's faces in the rotation that makes it upright, or why it has none."""
    detected = _detect(detector, photos)
    unsure = [each.has_face and not _is_confident(detector, each) for each in detected]
    leads = iter(_upright_leads(detector, list(compress(detected, unsure))))
    for each, was_checked in zip(detected, unsure, strict=True):
        lead = next(leads) if was_checked else np.inf
        if lead < 0:
            yield _best_rotation(detector, each, detector.side)
        elif lead < PLAINLY_UPRIGHT or not each.has_face or _is_suspect(detector, each):
            yield _best_rotation(detector, each, min(detector.side, COARSE_SIDE))
        else:
            yield each


def _is_confident(detector: Detector, detected: _Detected) -> bool:
    """Whether to trust the score alone, since an orientation check would add much to the photo's time."""
    if detected.faces.scores[0] < detector.proposer.sure_score or detected.is_tight:
        return False
    pixels = detected.photo.shape[0] * detected.photo.shape[1] * detector.scale(detected.photo) ** 2
    return bool(detector.proposer.fixed_size) or pixels < CHECK_IS_CHEAP


def _is_suspect(detector: Detector, detected: _Detected) -> bool:
    scores = detected.faces.scores
    return len(scores) <= FEW_FACES and scores[0] < detector.proposer.sure_score - SUSPECT_SCORE


def _evidence(scores: np.ndarray) -> np.ndarray:
    """Map scores to a scale on which detectors whose scores crowd near 1 compare with the others."""
    return -np.log1p(-scores.astype(float).clip(max=1 - 1e-6))


def _upright_leads(detector: Detector, detected: list[_Detected]) -> np.ndarray:
    """Return by how much each face, in a small close-up, beats its other three rotations: a quick check."""
    found = detector.look_at([each.close_up(FOUR_ROTATIONS) for each in detected])
    turns = _evidence(np.reshape([views.scores for views in found], (-1, len(TURNS))))
    return turns[:, 0] - turns[:, 1:].max(1)


def _best_rotation(detector: Detector, given: _Detected, search_side: int) -> _Detected | str:
    """Detect again in every rotation of a photo, since on its side the main face may have been missed."""
    rotated = [cv2.rotate(given.photo, code) for code in ROTATIONS.values()]
    turns = [given, *_detect(replace(detector, side=search_side), rotated)]
    evidence = [_uprightness(detector, each) if each.has_face else 0.0 for each in turns]
    at, (second, first) = int(np.argmax(evidence)), sorted(evidence)[-2:]
    best = turns[at]
    is_clear = at > 0 and first >= CLEAR_FACE and _upright_leads(detector, [best])[0] >= SEEMS_UPRIGHT
    if is_clear and first - second >= CLEAR_LEAD:
        # Detected at the full size, a rotated photo gives what it would have given upright.
        if search_side < detector.side and (full := _detect(detector, [best.photo])[0]).has_face:
            best = full
        return best._replace(turn=TURNS[at])
    if not given.has_face and not is_clear:
        return f"none reaches the score {detector.min_score:g}"
    if given.has_face and first - evidence[0] < (CLEAR_LEAD if is_clear else UNCLEAR_LEAD):
        return given._replace(doubtful=bool(first > evidence[0]))
    return "the photo seems not to be upright, and no rotation is clearly the right one"


def _uprightness(detector: Detector, detected: _Detected) -> float:
    """Rate how upright a face is: such a one scores highly, and its landmarks stay put in other views."""
    (views,) = detector.look_at([detected.close_up(FOUR_TILTS)])
    shown = views.landmarks[views.scores > 0]
    spread = np.nan_to_num(np.sqrt(shown.var(0).sum(1).mean())) if len(shown) else 0
    scores = np.append(views.scores, detected.faces.scores[0])
    return _evidence(scores).mean() - JITTER_PENALTY * spread / detected.faces.sides[0]


def _refined(detector: Detector, detected: list[_Detected]) -> Iterator[MainFace]:
    """Yield each first face, with landmarks from a level close-up where it needs those."""
    rough = [not detector.landmarker and _needs_refinement(detector, each) for each in detected]
    close_ups = [each.close_up(MIRROR_PAIR, _roll_correction(each)) for each in compress(detected, rough)]
    seen = iter(detector.look_at(close_ups))
    for each, is_rough in zip(detected, rough, strict=True):
        holds_up = is_rough and (views := next(seen)).scores.mean() >= each.faces.scores[0] / 2
        yield _in_given_photo(each, views.consensus() if holds_up else each.faces.landmarks[0])


def _needs_refinement(detector: Detector, detected: _Detected) -> bool:
    """Whether a face is tight, or so small in a large photo that the detector lost its detail."""
    side, scale = detected.faces.sides[0], detector.scale(detected.photo)
    return detected.is_tight or (side * scale < BLURRED_FACE and scale < 1 / 1.5)


def _roll_correction(detected: _Detected) -> float:
    """Return the clockwise rotation in degrees that makes a tilted face level."""
    landmarks = detected.faces.landmarks[0]
    return float(np.degrees(np.arctan2(*similarity(landmarks)[::-1, 0]))) if fit(landmarks) else 0.0


def _in_given_photo(detected: _Detected, landmarks: np.ndarray) -> MainFace:
    """Return the first face, rotated back into the pixels of the photo as it was given."""
    faces, (height, width) = detected.faces, detected.photo.shape[:2]
    own, *others = prominence(faces, height, width)
    points = np.vstack([faces.boxes[0].reshape(2, 2), landmarks])
    for _ in range(detected.turn // 90):
        points, height, width = np.column_stack([points[:, 1], width - 1 - points[:, 0]]), width, height
    box, score = np.concatenate([points[:2].min(0), points[:2].max(0)]), float(faces.scores[0])
    contested = any(other > RIVAL * own for other in others)
    return MainFace(box, score, points[2:], len(faces.scores), detected.turn, detected.doubtful, contested)
