"""Training crops, each a pure function of its random numbers.

A detector's crop is mostly a mosaic of four photos, which shows several times more faces for the same work.
Coordinates are continuous: pixel i covers [i, i + 1).
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from ...data.photos.images import CorruptImage
from ...runtime.errors import InputError
from ..choice import SIDE
from ..faces import MIRRORED
from ..labels import LabelledPhoto
from ..networks import landmark_cnn
from .config import PhotoSettings
from .occlusion import occlude
from .photos import Photos
from .rng import Rng

GREY = np.array([0.299, 0.587, 0.114])
MIN_VISIBLE, MIN_IGNORED = 0.5, 0.1  # the share of a face that lies inside its tile
REPLACEMENT_TRIES = 100
MIN_OCCLUDED_FACE, MIN_PORTRAIT_FACE = 20, 40  # the longer side of its box in a crop, in pixels
MAX_PORTRAIT_ZOOM = 2.5
AIMLESS_PORTRAITS = 0.3  # without them, the network learns that any small picture on black is a face


class TrainingCrop(NamedTuple):
    """A crop, or a tile of one, with its faces and the corrupt photos that were replaced in it."""

    pixels: np.ndarray
    boxes: np.ndarray
    landmarks: np.ndarray
    ignored: np.ndarray
    broken: Sequence[str] = ()


def has_landmarks(photo: LabelledPhoto) -> np.ndarray:
    """Return which of a photo's faces the landmark CNN can learn from."""
    return photo.counted(landmark_cnn.SIDE / 2) & np.isfinite(photo.landmarks).all((1, 2))


def mosaic(photos: Photos, rng: Rng, settings: PhotoSettings) -> TrainingCrop:
    """Make a training crop from tiles of random photos.

    An augmentation that is off draws no random number, so that earlier runs resume with the same crops.
    """
    side = settings.crop
    canvas = np.zeros((side, side, 3), np.uint8)
    across, down = [0, side], [0, side]
    if rng.chance(0.7):
        across.insert(1, int(rng.uniform(0.3, 0.7) * side))
        down.insert(1, int(rng.uniform(0.3, 0.7) * side))
    parts, broken = [], list[str]()
    for left, right in pairwise(across):
        for top, bottom in pairwise(down):
            photo, levels = _readable_photo(photos, rng, broken)
            corner, size = np.array([left, top]), np.array([right - left, bottom - top])
            if settings.tight and rng.chance(settings.tight) and len(_portrait_faces(photo)):
                tile = _tight_portrait(photo, levels, size, settings, *rng.spawn(1))
                corner += ((size - tile.pixels.shape[1::-1]) * rng.array(2)).astype(int)
            else:
                view = _view(photo, np.array(levels[0].shape[1::-1]), size, settings.least_face, rng)
                tile = _tile(photo, levels, view, size, settings, rng)
            (x, y), (height, width) = corner, tile.pixels.shape[:2]
            canvas[y : y + height, x : x + width] = tile.pixels
            parts.append((tile.boxes + np.tile(corner, 2), tile.landmarks + corner, tile.ignored))
    boxes, landmarks, ignored = (np.concatenate(part) for part in zip(*parts, strict=True))
    return TrainingCrop(canvas, boxes, landmarks, ignored, broken)


def face_square(photos: Photos, rng: Rng) -> TrainingCrop:
    """Crop one face for the landmark CNN, framed as loosely as a detector would."""
    broken: list[str] = []
    photo, levels = _readable_photo(photos, rng, broken)
    face = rng.choice(np.flatnonzero(has_landmarks(photo)))
    box, size = photo.boxes[face], np.full(2, landmark_cnn.SIDE)
    linear = _linear_map(
        size[0] / (landmark_cnn.CONTEXT * max(box[2:] - box[:2])) * rng.log_uniform(0.8, 1.25), rng
    )
    place = size * (rng.uniform(0.4, 0.6), rng.uniform(0.4, 0.6))
    view = np.column_stack([linear, place - linear @ (box[:2] + box[2:]) / 2])
    boxes, landmarks = _transformed_labels(photo, view)
    pixels = _colour_jitter(_warped(levels, view, size), rng)
    return TrainingCrop(pixels, boxes[[face]], landmarks[[face]], photo.ignored[[face]], broken)


def _readable_photo(photos: Photos, rng: Rng, broken: list[str]) -> tuple[LabelledPhoto, list[np.ndarray]]:
    chance = rng.uniform()
    for attempt in range(REPLACEMENT_TRIES):
        index = photos.draw((chance + attempt * math.sqrt(2)) % 1)
        try:
            return photos.training[index], photos.pyramid(index)
        except CorruptImage as cause:
            broken[:] = broken or [f"{photos.training[index].path}: {cause}"]
    raise InputError(
        f"{broken[0]}; {REPLACEMENT_TRIES} replacements were corrupt too. Download the photos again."
    )


def _tile(
    photo: LabelledPhoto,
    levels: list[np.ndarray],
    view: np.ndarray,
    size: np.ndarray,
    settings: PhotoSettings,
    rng: Rng,
) -> TrainingCrop:
    pixels, (boxes, landmarks) = _warped(levels, view, size), _transformed_labels(photo, view)
    if settings.occluded:
        large = (boxes[:, 2:] - boxes[:, :2]).max(1) >= MIN_OCCLUDED_FACE
        inside = ((boxes[:, :2] < size) & (boxes[:, 2:] > 0)).all(1)
        faces = np.flatnonzero(large & inside & ~photo.ignored & np.isfinite(landmarks).all((1, 2)))
        for face, own in zip(faces, rng.spawn(len(faces)), strict=True):
            if own.chance(settings.occluded):
                occlude(pixels, boxes[face], landmarks[face], own)
    cut = boxes.clip(0, np.tile(size, 2))
    sides = cut[:, 2:] - cut[:, :2]
    visible = sides.prod(1) / np.maximum((boxes[:, 2:] - boxes[:, :2]).prod(1), 1e-6)
    ignored = photo.ignored | (visible < MIN_VISIBLE) | (sides.max(1) < settings.least_face)
    kept = visible > MIN_IGNORED
    return TrainingCrop(_colour_jitter(pixels, rng), cut[kept], landmarks[kept], ignored[kept])


def _portrait_faces(photo: LabelledPhoto) -> np.ndarray:
    sides = (photo.boxes[:, 2:] - photo.boxes[:, :2]).max(1)
    return np.flatnonzero(~photo.ignored & (sides >= MIN_PORTRAIT_FACE))


def _tight_portrait(
    photo: LabelledPhoto, levels: list[np.ndarray], room: np.ndarray, settings: PhotoSettings, rng: Rng
) -> TrainingCrop:
    """Make a picture no larger than `room`, which one face fills or overflows, or of a random place."""
    box = photo.boxes[rng.choice(_portrait_faces(photo))]
    quarter_turns = rng.choice(np.arange(1, 4)) if rng.chance(settings.rotated) else 0
    room, sides = room[::-1] if quarter_turns % 2 else room, box[2:] - box[:2]
    extent = max(1.25 * room.min() * rng.log_uniform(0.4, 1), MIN_PORTRAIT_FACE)
    scale = min(extent / sides.max(), MAX_PORTRAIT_ZOOM)
    margins = rng.log_uniform(0.85, 1.5) * np.array([rng.uniform(0.95, 1.15), rng.uniform(0.9, 1.05)])
    size = np.minimum(np.ceil(sides * scale * margins), room).astype(int)
    target = (box[:2] + box[2:]) / 2 + sides * (rng.uniform(-0.1, 0.1), rng.uniform(-0.1, 0.1))
    if rng.chance(AIMLESS_PORTRAITS):
        size = np.ceil(size * (rng.log_uniform(0.35, 1), rng.uniform(0.7, 1))).astype(int)
        target = np.array(levels[0].shape[1::-1]) * rng.array(2)
    linear = _linear_map(scale, rng)
    tile = _tile(photo, levels, np.column_stack([linear, size / 2 - linear @ target]), size, settings, rng)
    if not quarter_turns:
        return tile
    turned = np.rot90(tile.pixels, quarter_turns)
    return TrainingCrop(turned, tile.boxes[:0], tile.landmarks[:0], tile.ignored[:0])


def _view(
    photo: LabelledPhoto, whole: np.ndarray, size: np.ndarray, least_face: float, rng: Rng
) -> np.ndarray:
    """Draw the affine map from a photo into a tile: mostly near its usual scale, and mostly onto a face."""
    scale = min(1.0, SIDE / whole.max()) * rng.log_uniform(0.55, 1.8)
    target = whole * (rng.uniform(), rng.uniform())
    faces = np.flatnonzero(~photo.ignored)
    if len(faces) and rng.chance(0.8):
        box = photo.boxes[rng.choice(faces)]
        target, extent = (box[:2] + box[2:]) / 2, float(max(box[2:] - box[:2]))
        largest = max(1.15 * size.min(), 3 * least_face)
        if extent * scale > largest or rng.chance(0.25):
            scale = min(rng.log_uniform(min(max(16, least_face), largest), largest) / extent, 2.5)
        scale = max(scale, 1.6 * least_face / extent)
        slack = np.maximum(size - extent * scale, 0.2 * size) / scale
        target = target + slack * (rng.uniform(-0.5, 0.5), rng.uniform(-0.5, 0.5))
    if rng.chance(0.85):  # otherwise black may show beyond the photo, as it does in padding
        reach = np.minimum(size / scale, whole) / 2
        target = target.clip(reach, whole - reach)
    linear = _linear_map(scale, rng)
    return np.column_stack([linear, size / 2 - linear @ target])


def _linear_map(scale: float, rng: Rng) -> np.ndarray:
    """Return a scaling with a random stretch, mirror and rotation."""
    angle = math.radians(rng.uniform(-20, 20) + rng.uniform(-20, 20)) * rng.chance(0.3)
    stretch, mirror = rng.log_uniform(0.93, 1.07), -1 if rng.chance(0.5) else 1
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    return scale * rotation * (mirror * stretch, 1 / stretch)


def _warped(levels: list[np.ndarray], view: np.ndarray, size: np.ndarray) -> np.ndarray:
    scale = math.sqrt(abs(view[0, 0] * view[1, 1] - view[0, 1] * view[1, 0]))
    level = min(max(math.floor(-math.log2(scale)), 0), len(levels) - 1)
    linear = view[:, :2] * 2**level
    by_index = np.column_stack([linear, view[:, 2] + linear.sum(1) / 2 - 0.5])  # OpenCV counts pixel centres
    return cv2.warpAffine(levels[level], by_index, tuple(size.tolist()))


def _colour_jitter(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    saturation = 0.0 if rng.chance(0.08) else rng.uniform(0.5, 1.4)
    gains = rng.log_uniform(0.6, 1.4) * np.array([rng.log_uniform(0.87, 1.15) for _ in range(3)])
    mix = gains[:, None] * (saturation * np.eye(3) + (1 - saturation) * GREY)
    return cv2.transform(pixels, np.column_stack([mix, np.full(3, rng.uniform(-25, 25))]))


def _transformed_labels(photo: LabelledPhoto, view: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Map a photo's boxes and landmarks into a view.

    A face is about an ellipse, so a rotated one gets the box of its rotated ellipse.
    """
    linear, shift = view[:, :2].T, view[:, 2]
    centres = (photo.boxes[:, :2] + photo.boxes[:, 2:]) / 2 @ linear + shift
    halves = np.sqrt(((photo.boxes[:, 2:] - photo.boxes[:, :2]) / 2) ** 2 @ linear**2)
    landmarks = photo.landmarks @ linear + shift
    mirrored = view[0, 0] * view[1, 1] < 0
    return np.hstack([centres - halves, centres + halves]), landmarks[:, MIRRORED] if mirrored else landmarks
