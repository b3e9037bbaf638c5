"""Data augmentation. Its random parameters are drawn as plain numbers, so that both loaders do the same."""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

from ..photos.images import resize
from ..settings import AugmentSettings
from .degrade import NUMBERS, degrade, draw_degradations
from .order import uniforms

GREY = 128
LUMA = np.array([0.299, 0.587, 0.114])
ERASED_SIDE = 0.15, 0.5


class Transform(NamedTuple):
    """How a decoded image becomes the network's input. It is the same for a whole run."""

    augment: AugmentSettings
    side: int
    mean: tuple[float, ...]
    """In the order of the output's channels, as is `std`."""
    std: tuple[float, ...]
    bgr: bool
    """Whether the channels are reversed before they are normalised."""


class Draws(NamedTuple):
    """The random parameters, with one row per sample, in the order in which they apply."""

    window: np.ndarray
    """Top, left, bottom and right of the part to show, as shares of the stored image's sides."""
    degradation: np.ndarray
    colour: np.ndarray
    """A 3x4 affine map of RGB."""
    erased: np.ndarray
    """Top, left, height and width in output pixels; without area where nothing is erased."""
    flip: np.ndarray

    def rows(self, rows: slice) -> "Draws":
        return Draws(*(column[rows] for column in self))


def draw(transform: Transform, seed: int, positions: np.ndarray) -> Draws:
    augment, numbers = transform.augment, uniforms(seed, positions, 13 + NUMBERS)
    flip, erase, zoom, brightness, contrast, saturation = numbers[:6]
    window_place, erased_size, erased_place = numbers[6:8], numbers[8:10], numbers[10:12]

    share = 1 - (1 - augment.crop) * zoom
    corner = (1 - share) * window_place
    window = np.concatenate([corner, np.minimum(corner + share, 1)])

    extent = np.rint(np.interp(erased_size, (0, 1), ERASED_SIDE) * transform.side) * (erase < augment.erase)
    erased = np.concatenate([np.floor(erased_place * (transform.side - extent + 1)), extent])

    jitters = numbers[12] < augment.jitter
    colour = _colour_maps(
        _factors(brightness, augment.brightness * jitters),
        _factors(contrast, augment.contrast * jitters),
        _factors(saturation, augment.saturation * jitters),
    )
    return Draws(
        np.ascontiguousarray(window.T, np.float32),
        draw_degradations(augment, transform.side, numbers[13:]),
        colour.astype(np.float32),
        np.ascontiguousarray(erased.T, np.float32),
        (flip < augment.flip).astype(np.int32),
    )


def render(images: Iterable[np.ndarray], draws: Draws, transform: Transform) -> np.ndarray:
    """Apply the draws to RGB images with OpenCV, and give them as one uint8 array, not yet normalised."""
    augment, side = transform.augment, transform.side
    rendered = np.empty((len(draws.flip), side, side, 3), np.uint8)
    for row, stored in enumerate(images):
        image = resize(stored, side, draws.window[row] if augment.crop < 1 else None)
        if augment.degrades:
            image = degrade(image, draws.degradation[row])
        if augment.changes_colour:
            image = cv2.transform(image, draws.colour[row])
        if augment.erase:
            top, left, height, width = map(int, draws.erased[row])
            image[top : top + height, left : left + width] = GREY
        if transform.bgr:
            image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
        if draws.flip[row]:
            cv2.flip(image, 1, dst=rendered[row])
        else:
            rendered[row] = image
    return rendered


def _factors(numbers: np.ndarray, amount: np.ndarray) -> np.ndarray:
    return (1 + amount * (2 * numbers - 1))[:, None, None]


def _colour_maps(brightness: np.ndarray, contrast: np.ndarray, saturation: np.ndarray) -> np.ndarray:
    mixing = saturation * np.eye(3) + (1 - saturation) * LUMA
    shift = ((1 - contrast) * GREY).repeat(3, axis=1)
    return brightness * np.concatenate([contrast * mixing, shift], axis=2)
