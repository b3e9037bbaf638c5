"""Training crops, each a pure function of its random numbers.

A detector's crop is mostly a mosaic of four photos, which shows several times the faces for the same work.
Coordinates are continuous: pixel i covers [i, i + 1).
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from ...data.photos.images import CorruptImage
from ...runtime.errors import InputError
from ..choice import SIDE
from ..faces import MIRRORED
from ..labels import Labelled
from ..networks import landmark_cnn
from .photos import Photos

NUMBERS_PER_CROP = 128
GREY = np.array([0.299, 0.587, 0.114])
LEAST_VISIBLE, LEAST_IGNORED = 0.5, 0.1  # shares of a face that a tile's edge leaves
REPLACEMENT_TRIES = 100


class Crop(NamedTuple):
    pixels: np.ndarray
    boxes: np.ndarray
    landmarks: np.ndarray
    ignored: np.ndarray
    broken: list[str]


class Dice:
    def __init__(self, numbers: np.ndarray) -> None:
        self._numbers: Iterator[float] = iter(numbers.tolist())

    def between(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * next(self._numbers)

    def factor(self, low: float, high: float) -> float:
        return math.exp(self.between(math.log(low), math.log(high)))

    def chance(self, probability: float) -> bool:
        return self.between() < probability

    def one_of(self, rows: np.ndarray) -> int:
        return int(rows[int(self.between(0, len(rows)))])


def has_landmarks(photo: Labelled) -> np.ndarray:
    """The faces that the landmark CNN can learn from."""
    large = (photo.boxes[:, 3] - photo.boxes[:, 1]) >= landmark_cnn.SIDE / 2
    return large & ~photo.ignored & np.isfinite(photo.landmarks).all((1, 2))


def mosaic(photos: Photos, dice: Dice, side: int, least_face: float) -> Crop:
    canvas = np.zeros((side, side, 3), np.uint8)
    across, down = [0, side], [0, side]
    if dice.chance(0.7):
        across.insert(1, int(dice.between(0.3, 0.7) * side))
        down.insert(1, int(dice.between(0.3, 0.7) * side))
    parts, broken = [], list[str]()
    for left, right in pairwise(across):
        for top, bottom in pairwise(down):
            photo, levels = _sound_photo(photos, dice, broken)
            size = np.array([right - left, bottom - top])
            view = _view(photo, np.array(levels[0].shape[1::-1]), size, least_face, dice)
            canvas[top:bottom, left:right] = _recoloured(_warped(levels, view, size), dice)
            boxes, landmarks, ignored = _visible(*_moved(photo, view), photo.ignored, size, least_face)
            corner = np.array([left, top])
            parts.append((boxes + np.tile(corner, 2), landmarks + corner, ignored))
    boxes, landmarks, ignored = (np.concatenate(part) for part in zip(*parts, strict=True))
    return Crop(canvas, boxes, landmarks, ignored, broken)


def face_square(photos: Photos, dice: Dice) -> Crop:
    """One face for the landmark CNN, framed as loosely as a detector would."""
    broken: list[str] = []
    photo, levels = _sound_photo(photos, dice, broken)
    face = dice.one_of(np.flatnonzero(has_landmarks(photo)))
    box, size = photo.boxes[face], np.full(2, landmark_cnn.SIDE)
    turn = _turn(size[0] / (landmark_cnn.CONTEXT * max(box[2:] - box[:2])) * dice.factor(0.8, 1.25), dice)
    place = size * (dice.between(0.4, 0.6), dice.between(0.4, 0.6))
    view = np.column_stack([turn, place - turn @ (box[:2] + box[2:]) / 2])
    boxes, landmarks = _moved(photo, view)
    pixels = _recoloured(_warped(levels, view, size), dice)
    return Crop(pixels, boxes[[face]], landmarks[[face]], photo.ignored[[face]], broken)


def _sound_photo(photos: Photos, dice: Dice, broken: list[str]) -> tuple[Labelled, list[np.ndarray]]:
    chance = dice.between()
    for attempt in range(REPLACEMENT_TRIES):
        index = photos.draw((chance + attempt * math.sqrt(2)) % 1)
        try:
            return photos.training[index], photos.pyramid(index)
        except CorruptImage as cause:
            broken[:] = broken or [f"{photos.training[index].path}: {cause}"]
    raise InputError(
        f"{broken[0]}; and so are {REPLACEMENT_TRIES} tried in its place. Fetch the photos again."
    )


def _view(photo: Labelled, whole: np.ndarray, size: np.ndarray, least_face: float, dice: Dice) -> np.ndarray:
    """The affine map from a photo into a tile: mostly near its usual scale, and mostly onto a face."""
    scale = min(1.0, SIDE / whole.max()) * dice.factor(0.55, 1.8)
    target = whole * (dice.between(), dice.between())
    faces = np.flatnonzero(~photo.ignored)
    if len(faces) and dice.chance(0.8):
        box = photo.boxes[dice.one_of(faces)]
        target, extent = (box[:2] + box[2:]) / 2, float(max(box[2:] - box[:2]))
        largest = max(1.15 * size.min(), 3 * least_face)
        if extent * scale > largest or dice.chance(0.25):
            scale = min(dice.factor(min(max(16, least_face), largest), largest) / extent, 2.5)
        scale = max(scale, 1.6 * least_face / extent)
        slack = np.maximum(size - extent * scale, 0.2 * size) / scale
        target = target + slack * (dice.between(-0.5, 0.5), dice.between(-0.5, 0.5))
    if dice.chance(0.85):  # otherwise black may show beyond the photo, as it does in padding
        reach = np.minimum(size / scale, whole) / 2
        target = target.clip(reach, whole - reach)
    turn = _turn(scale, dice)
    return np.column_stack([turn, size / 2 - turn @ target])


def _turn(scale: float, dice: Dice) -> np.ndarray:
    """Scaling, with a random stretch, mirror and rotation."""
    angle = math.radians(dice.between(-20, 20) + dice.between(-20, 20)) * dice.chance(0.3)
    stretch, mirror = dice.factor(0.93, 1.07), -1 if dice.chance(0.5) else 1
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    return scale * rotation * (mirror * stretch, 1 / stretch)


def _scale(view: np.ndarray) -> float:
    return math.sqrt(abs(view[0, 0] * view[1, 1] - view[0, 1] * view[1, 0]))


def _warped(levels: list[np.ndarray], view: np.ndarray, size: np.ndarray) -> np.ndarray:
    level = min(max(math.floor(-math.log2(_scale(view))), 0), len(levels) - 1)
    turn = view[:, :2] * 2**level
    by_index = np.column_stack([turn, view[:, 2] + turn.sum(1) / 2 - 0.5])  # OpenCV counts pixel centres
    return cv2.warpAffine(levels[level], by_index, tuple(size.tolist()))


def _recoloured(pixels: np.ndarray, dice: Dice) -> np.ndarray:
    saturation = 0.0 if dice.chance(0.08) else dice.between(0.5, 1.4)
    gains = dice.factor(0.6, 1.4) * np.array([dice.factor(0.87, 1.15) for _ in range(3)])
    mix = gains[:, None] * (saturation * np.eye(3) + (1 - saturation) * GREY)
    return cv2.transform(pixels, np.column_stack([mix, np.full(3, dice.between(-25, 25))]))


def _moved(photo: Labelled, view: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A face is about an ellipse, so a turned one gets the box of its turned ellipse."""
    turn, shift = view[:, :2].T, view[:, 2]
    centres = (photo.boxes[:, :2] + photo.boxes[:, 2:]) / 2 @ turn + shift
    halves = np.sqrt(((photo.boxes[:, 2:] - photo.boxes[:, :2]) / 2) ** 2 @ turn**2)
    landmarks = photo.landmarks @ turn + shift
    mirrored = view[0, 0] * view[1, 1] < 0
    return np.hstack([centres - halves, centres + halves]), landmarks[:, MIRRORED] if mirrored else landmarks


def _visible(
    boxes: np.ndarray, landmarks: np.ndarray, ignored: np.ndarray, size: np.ndarray, least_face: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    cut = boxes.clip(0, np.tile(size, 2))
    sides = cut[:, 2:] - cut[:, :2]
    share = sides.prod(1) / np.maximum((boxes[:, 2:] - boxes[:, :2]).prod(1), 1e-6)
    ignored = ignored | (share < LEAST_VISIBLE) | (sides.max(1) < least_face)
    kept = share > LEAST_IGNORED
    return cut[kept], landmarks[kept], ignored[kept]
