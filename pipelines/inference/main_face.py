"""The face that a photo is of, which way up it is, and its landmarks.

Each step takes only the photos that the step before left in doubt, and takes them as one batch.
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
BLURRED_FACE = 48  # a side in the detector's view that is too small for landmarks
TIGHT_FACE = 0.7  # of the photo's shorter side. Such a face scores highly any way up, and its landmarks stray
CHECK_IS_CHEAP = 400 * 400  # from so many pixels in the detector's view
WEAK_SCORE = 0.07  # so far below the detector's sure score, a close-up gives better landmarks

TURNS = 0, 90, 180, 270
ROTATIONS = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}
HASTY_SIDE = 256  # for the other turns of a photo that shows no sign of being turned
FOUR_TURNS = Layout(64, 46, tuple(map(View, TURNS)))
FOUR_TILTS = Layout(96, 64, (View(), View(mirrored=True), View(20), View(-20, mirrored=True)))
# The rest is on the scale of `_evidence`. scripts/studies/main-face measures what these give.
UNSTEADY = 2.0  # is lost where landmarks differ between views by the face's side
PLAINLY_UPRIGHT, SEEMS_UPRIGHT = 0.6, 0.3  # leads over the other three of FOUR_TURNS
CLEAR_FACE = 1.0  # what is no face stays below this, in the best of its turns
CLEAR_LEAD = 0.25  # of one turn over another
# Most photos are upright, and a masked face looks much the same any way up: an unclear rival needs more.
UNCLEAR_LEAD = 0.7


class MainFace(NamedTuple):
    box: np.ndarray
    """x1, y1, x2, y2 in the pixels of the photo as it was given."""
    score: float
    landmarks: np.ndarray
    faces: int
    """How many faces the photo shows."""
    turn: int
    """The degrees clockwise that turn the photo upright: 0, 90, 180 or 270."""
    doubtful: bool = False
    """The photo was taken as it is, although another turn looked slightly better."""


class _Seen(NamedTuple):
    photo: np.ndarray
    """After the turn."""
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
    seen = _see(detector, photos)
    leads = [np.inf if each.has_face else 0.0 for each in seen]
    unsure = [each.has_face and not _is_sure(detector, each) for each in seen]
    leads = _revise(leads, unsure, seen, partial(_upright_leads, detector))
    upright: list[_Seen | str] = list(seen)
    for side, where in (
        (detector.side, [lead < 0 for lead in leads]),
        (min(detector.side, HASTY_SIDE), [0 <= lead < PLAINLY_UPRIGHT for lead in leads]),
    ):
        upright = _revise(upright, where, seen, partial(_upright, detector, side))
    found = [each for each in upright if not isinstance(each, str)]
    results = map(_in_given_photo, found, _landmarks(detector, found))
    return [each if isinstance(each, str) else next(results) for each in upright]


def subject(faces: Faces, height: int, width: int) -> int:
    """The face that the photo is of: large, central and certain."""
    offsets = (faces.boxes[:, :2] + faces.boxes[:, 2:]) / 2 / (width, height) - 0.5
    return int((faces.sides * faces.scores * np.exp(-OFF_CENTRE * (offsets**2).sum(1))).argmax())


def main_face_landmarks(detector: Detector, photo: np.ndarray, faces: Faces) -> np.ndarray:
    """For a photo that is known to be upright."""
    return _landmarks(detector, [_main_first(photo, faces)])[0]


def _revise(
    values: list[T], where: list[bool], seen: list[_Seen], work: Callable[[list[_Seen]], Iterable[T]]
) -> list[T]:
    """`values`, with those at `where` replaced by what `work` makes of their photos."""
    revised = iter(work([each for each, chosen in zip(seen, where, strict=True) if chosen]))
    return [next(revised) if chosen else value for value, chosen in zip(values, where, strict=True)]


def _see(detector: Detector, photos: Sequence[np.ndarray], turn: int = 0) -> list[_Seen]:
    turned = [cv2.rotate(photo, ROTATIONS[turn]) if turn else np.ascontiguousarray(photo) for photo in photos]
    return [_main_first(*each, turn) for each in zip(turned, detector.detect(turned), strict=True)]


def _main_first(photo: np.ndarray, faces: Faces, turn: int = 0) -> _Seen:
    if (count := len(faces.scores)) > 1:
        faces = faces.rows(np.roll(np.arange(count), -subject(faces, *photo.shape[:2])))
    return _Seen(photo, faces, turn)


def _is_tight(seen: _Seen) -> bool:
    return bool(seen.faces.sides[0] > TIGHT_FACE * min(seen.photo.shape[:2]))


def _is_sure(detector: Detector, seen: _Seen) -> bool:
    """Whether the score alone must do, since a check would add much to the photo's time."""
    if not seen.has_face or seen.faces.scores[0] < detector.proposer.sure_score or _is_tight(seen):
        return False
    pixels = seen.photo.shape[0] * seen.photo.shape[1] * detector.scale(seen.photo) ** 2
    return bool(detector.proposer.fixed_size) or pixels < CHECK_IS_CHEAP


def _evidence(scores: np.ndarray) -> np.ndarray:
    """On this scale, detectors whose scores crowd near 1 compare with the others."""
    return -np.log1p(-scores.astype(float).clip(max=1 - 1e-6))


def _upright_leads(detector: Detector, seen: list[_Seen]) -> np.ndarray:
    """The quick check: by how much each face, in a small close-up, beats its other three turns."""
    looks = detector.look_at([each.close_up(FOUR_TURNS) for each in seen])
    turns = _evidence(np.reshape([views.scores for views in looks], (-1, len(TURNS))))
    return turns[:, 0] - turns[:, 1:].max(1)


def _upright(detector: Detector, search_side: int, seen: list[_Seen]) -> Iterator[_Seen | str]:
    """Searches each photo anew in every turn: on its side, the main face may have been missed."""
    searcher, photos = replace(detector, side=search_side), [each.photo for each in seen]
    turns = [seen, *(_see(searcher, photos, turn) for turn in TURNS[1:])]
    evidence = np.transpose([_uprightness(detector, each) for each in turns])
    best = [turns[turn][at] for at, turn in enumerate(evidence.argmax(1))]
    rivals = [each.turn > 0 and own.max() >= CLEAR_FACE for each, own in zip(best, evidence, strict=True)]
    clear = _revise(rivals, rivals, best, lambda some: _upright_leads(detector, some) >= SEEMS_UPRIGHT)
    if search_side < detector.side:
        best = _revise(best, clear, best, partial(_seen_in_full, detector))
    for given, rival, own, is_clear in zip(seen, best, evidence, clear, strict=True):
        second, first = np.sort(own)[-2:]
        if is_clear and first - second >= CLEAR_LEAD:
            yield rival
        elif not given.has_face and not is_clear:
            yield f"none reaches the score {detector.min_score:g}"
        elif given.has_face and first - own[0] < (CLEAR_LEAD if is_clear else UNCLEAR_LEAD):
            yield given._replace(doubtful=bool(first > own[0]))
        else:
            yield "the photo seems not to be upright, and no turn is clearly the right one"


def _seen_in_full(detector: Detector, seen: list[_Seen]) -> Iterator[_Seen]:
    """So that a turned photo gives what it would have given upright."""
    for hasty, full in zip(seen, _see(detector, [each.photo for each in seen]), strict=True):
        yield full._replace(turn=hasty.turn) if full.has_face else hasty


def _uprightness(detector: Detector, seen: list[_Seen]) -> list[float]:
    """An upright face scores more highly, and its landmarks stay put when it is mirrored or tilted."""

    def weigh(each: _Seen, views: Faces) -> float:
        shown = views.landmarks[views.scores > 0]
        spread = np.nan_to_num(np.sqrt(shown.var(0).sum(1).mean())) if len(shown) else 0
        scores = np.append(views.scores, each.faces.scores[0])
        return _evidence(scores).mean() - UNSTEADY * spread / each.faces.sides[0]

    def weigh_all(some: list[_Seen]) -> Iterator[float]:
        return map(weigh, some, detector.look_at([each.close_up(FOUR_TILTS) for each in some]))

    return _revise([0.0] * len(seen), [each.has_face for each in seen], seen, weigh_all)


def _landmarks(detector: Detector, seen: list[_Seen]) -> list[np.ndarray]:
    def look_closer(some: list[_Seen]) -> Iterator[np.ndarray]:
        close_ups = [each.close_up(MIRROR_PAIR, _levelling(each.faces.landmarks[0])) for each in some]
        for each, views in zip(some, detector.look_at(close_ups), strict=True):
            holds_up = views.scores.mean() >= each.faces.scores[0] / 2
            yield (consensus(views) if holds_up else each.faces).landmarks[0]

    rough = [not detector.landmarker and _has_rough_landmarks(detector, each) for each in seen]
    return _revise([each.faces.landmarks[0] for each in seen], rough, seen, look_closer)


def _has_rough_landmarks(detector: Detector, seen: _Seen) -> bool:
    """A weak or tight face, or a small one in a large photo, which lost its detail in the detector's view."""
    side, scale = seen.faces.sides[0], detector.scale(seen.photo)
    is_blurred = side * scale < BLURRED_FACE and scale < 1 / 1.5
    return is_blurred or _is_tight(seen) or seen.faces.scores[0] < detector.proposer.sure_score - WEAK_SCORE


def _levelling(landmarks: np.ndarray) -> float:
    """The degrees clockwise that make a tilted face level."""
    return float(np.degrees(np.arctan2(*similarity(landmarks)[::-1, 0]))) if fit(landmarks) else 0.0


def _in_given_photo(seen: _Seen, landmarks: np.ndarray) -> MainFace:
    points, (height, width) = np.vstack([seen.faces.boxes[0].reshape(2, 2), landmarks]), seen.photo.shape[:2]
    for _ in range(seen.turn // 90):
        points, height, width = np.column_stack([points[:, 1], width - 1 - points[:, 0]]), width, height
    box = np.concatenate([points[:2].min(0), points[:2].max(0)])
    return MainFace(
        box, float(seen.faces.scores[0]), points[2:], len(seen.faces.scores), seen.turn, seen.doubtful
    )
