"""A photo's main face, with its orientation and its landmarks.

Each stage runs, as one batch, only on the photos that the stage before it left undecided.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import cv2
import numpy as np

from ..data.photos.template import fit, similarity
from ..detect.close_ups import MIRROR_PAIR, CloseUp, Layout, View, consensus
from ..detect.detector import Detector
from ..detect.faces import Faces

T = TypeVar("T")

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
    photo: np.ndarray
    """After the rotation."""
    faces: Faces
    """The main one first."""
    turn: int = 0
    doubtful: bool = False

    @property
    def has_face(self) -> bool:
        return len(self.faces.scores) > 0

    def close_up(self, layout: Layout, degrees: float = 0) -> CloseUp:
        return CloseUp(self.photo, self.faces.boxes[0], layout, degrees)


def main_faces(detector: Detector, photos: Sequence[np.ndarray]) -> list[MainFace | str]:
    """Each photo's main face, or why it has none."""
    upright = _detect_upright(detector, photos)
    found = [each for each in upright if not isinstance(each, str)]
    results = map(_in_given_photo, found, _landmarks(detector, found))
    return [each if isinstance(each, str) else next(results) for each in upright]


def all_faces(detector: Detector, photo: np.ndarray) -> list[MainFace] | str:
    """Every face of a photo, the main one first, or why it has none. The main face decides the rotation."""
    (upright,) = _detect_upright(detector, [photo])
    if isinstance(upright, str):
        return upright
    faces, order = upright.faces, np.arange(len(upright.faces.scores))
    each_first = [upright._replace(faces=faces.rows(np.roll(order, -at))) for at in order]
    return list(map(_in_given_photo, each_first, _landmarks(detector, each_first)))


def _detect_upright(detector: Detector, photos: Sequence[np.ndarray]) -> list[_Detected | str]:
    detected = _detect(detector, photos)
    leads = [np.inf if each.has_face else 0.0 for each in detected]
    unsure = [each.has_face and not _is_confident(detector, each) for each in detected]
    leads = _update_where(leads, unsure, detected, partial(_upright_leads, detector))
    leads = [
        min(lead, 0) if _is_suspect(detector, each) else lead
        for lead, each in zip(leads, detected, strict=True)
    ]
    upright: list[_Detected | str] = list(detected)
    for side, where in (
        (detector.side, [lead < 0 for lead in leads]),
        (min(detector.side, COARSE_SIDE), [0 <= lead < PLAINLY_UPRIGHT for lead in leads]),
    ):
        upright = _update_where(upright, where, detected, partial(_upright, detector, side))
    return upright


def main_face_index(faces: Faces, height: int, width: int) -> int:
    """Return which face is the main one: large, central and confidently detected."""
    return int(_prominence(faces, height, width).argmax())


def _prominence(faces: Faces, height: int, width: int) -> np.ndarray:
    offsets = (faces.boxes[:, :2] + faces.boxes[:, 2:]) / 2 / (width, height) - 0.5
    return faces.sides * faces.scores * np.exp(-OFF_CENTRE * (offsets**2).sum(1))


def _update_where(
    values: list[T],
    where: list[bool],
    detected: list[_Detected],
    work: Callable[[list[_Detected]], Iterable[T]],
) -> list[T]:
    """`values`, with those at `where` replaced by what `work` makes of their photos."""
    updated = iter(work([each for each, chosen in zip(detected, where, strict=True) if chosen]))
    return [next(updated) if chosen else value for value, chosen in zip(values, where, strict=True)]


def _detect(detector: Detector, photos: Sequence[np.ndarray], turn: int = 0) -> list[_Detected]:
    turned = [cv2.rotate(photo, ROTATIONS[turn]) if turn else np.ascontiguousarray(photo) for photo in photos]
    return [_main_first(*each, turn) for each in zip(turned, detector.detect(turned), strict=True)]


def _main_first(photo: np.ndarray, faces: Faces, turn: int = 0) -> _Detected:
    if (count := len(faces.scores)) > 1:
        faces = faces.rows(np.roll(np.arange(count), -main_face_index(faces, *photo.shape[:2])))
    return _Detected(photo, faces, turn)


def _is_tight(detected: _Detected) -> bool:
    return bool(detected.faces.sides[0] > TIGHT_FACE * min(detected.photo.shape[:2]))


def _is_confident(detector: Detector, detected: _Detected) -> bool:
    """Whether to trust the score alone, since an orientation check would add much to the photo's time."""
    if (
        not detected.has_face
        or detected.faces.scores[0] < detector.proposer.sure_score
        or _is_tight(detected)
    ):
        return False
    pixels = detected.photo.shape[0] * detected.photo.shape[1] * detector.scale(detected.photo) ** 2
    return bool(detector.proposer.fixed_size) or pixels < CHECK_IS_CHEAP


def _is_suspect(detector: Detector, detected: _Detected) -> bool:
    scores = detected.faces.scores
    return 0 < len(scores) <= FEW_FACES and scores[0] < detector.proposer.sure_score - SUSPECT_SCORE


def _evidence(scores: np.ndarray) -> np.ndarray:
    """Map scores to a scale on which detectors whose scores crowd near 1 compare with the others."""
    return -np.log1p(-scores.astype(float).clip(max=1 - 1e-6))


def _upright_leads(detector: Detector, detected: list[_Detected]) -> np.ndarray:
    """The quick check: by how much each face, in a small close-up, beats its other three rotations."""
    found = detector.look_at([each.close_up(FOUR_ROTATIONS) for each in detected])
    turns = _evidence(np.reshape([views.scores for views in found], (-1, len(TURNS))))
    return turns[:, 0] - turns[:, 1:].max(1)


def _upright(detector: Detector, search_side: int, detected: list[_Detected]) -> Iterator[_Detected | str]:
    """Detects again in every rotation of each photo: on its side, the main face may have been missed."""
    searcher, photos = replace(detector, side=search_side), [each.photo for each in detected]
    turns = [detected, *(_detect(searcher, photos, turn) for turn in TURNS[1:])]
    evidence = np.transpose([_uprightness(detector, each) for each in turns])
    best = [turns[turn][at] for at, turn in enumerate(evidence.argmax(1))]
    rivals = [each.turn > 0 and own.max() >= CLEAR_FACE for each, own in zip(best, evidence, strict=True)]
    clear = _update_where(rivals, rivals, best, lambda some: _upright_leads(detector, some) >= SEEMS_UPRIGHT)
    if search_side < detector.side:
        best = _update_where(best, clear, best, partial(_detected_at_full_size, detector))
    for given, rival, own, is_clear in zip(detected, best, evidence, clear, strict=True):
        second, first = np.sort(own)[-2:]
        if is_clear and first - second >= CLEAR_LEAD:
            yield rival
        elif not given.has_face and not is_clear:
            yield f"none reaches the score {detector.min_score:g}"
        elif given.has_face and first - own[0] < (CLEAR_LEAD if is_clear else UNCLEAR_LEAD):
            yield given._replace(doubtful=bool(first > own[0]))
        else:
            yield "the photo seems not to be upright, and no rotation is clearly the right one"


def _detected_at_full_size(detector: Detector, detected: list[_Detected]) -> Iterator[_Detected]:
    """Detect again at the full size, so that a rotated photo gives what it would have given upright."""
    for coarse, full in zip(detected, _detect(detector, [each.photo for each in detected]), strict=True):
        yield full._replace(turn=coarse.turn) if full.has_face else coarse


def _uprightness(detector: Detector, detected: list[_Detected]) -> list[float]:
    """Rate how upright each face is: such a one scores highly, and its landmarks stay put in other views."""

    def weigh(each: _Detected, views: Faces) -> float:
        shown = views.landmarks[views.scores > 0]
        spread = np.nan_to_num(np.sqrt(shown.var(0).sum(1).mean())) if len(shown) else 0
        scores = np.append(views.scores, each.faces.scores[0])
        return _evidence(scores).mean() - JITTER_PENALTY * spread / each.faces.sides[0]

    def weigh_all(some: list[_Detected]) -> Iterator[float]:
        return map(weigh, some, detector.look_at([each.close_up(FOUR_TILTS) for each in some]))

    return _update_where([0.0] * len(detected), [each.has_face for each in detected], detected, weigh_all)


def _landmarks(detector: Detector, detected: list[_Detected]) -> list[np.ndarray]:
    def refine(some: list[_Detected]) -> Iterator[np.ndarray]:
        close_ups = [each.close_up(MIRROR_PAIR, _roll_correction(each.faces.landmarks[0])) for each in some]
        for each, views in zip(some, detector.look_at(close_ups), strict=True):
            holds_up = views.scores.mean() >= each.faces.scores[0] / 2
            yield (consensus(views) if holds_up else each.faces).landmarks[0]

    rough = [not detector.landmarker and _needs_refinement(detector, each) for each in detected]
    return _update_where([each.faces.landmarks[0] for each in detected], rough, detected, refine)


def _needs_refinement(detector: Detector, detected: _Detected) -> bool:
    """Whether a face is tight, or so small in a large photo that the detector lost its detail."""
    side, scale = detected.faces.sides[0], detector.scale(detected.photo)
    return _is_tight(detected) or (side * scale < BLURRED_FACE and scale < 1 / 1.5)


def _roll_correction(landmarks: np.ndarray) -> float:
    """The clockwise rotation in degrees that makes a tilted face level."""
    return float(np.degrees(np.arctan2(*similarity(landmarks)[::-1, 0]))) if fit(landmarks) else 0.0


def _in_given_photo(detected: _Detected, landmarks: np.ndarray) -> MainFace:
    points, (height, width) = (
        np.vstack([detected.faces.boxes[0].reshape(2, 2), landmarks]),
        detected.photo.shape[:2],
    )
    prominence = _prominence(detected.faces, height, width)
    for _ in range(detected.turn // 90):
        points, height, width = np.column_stack([points[:, 1], width - 1 - points[:, 0]]), width, height
    box = np.concatenate([points[:2].min(0), points[:2].max(0)])
    return MainFace(
        box,
        float(detected.faces.scores[0]),
        points[2:],
        len(detected.faces.scores),
        detected.turn,
        detected.doubtful,
        bool((prominence[1:] > RIVAL * prominence[0]).any()),
    )
