"""Augmentations that lower an image's quality: AdaFace's black-out and low resolution, and blur."""

from typing import Any

import cv2
import numpy as np

from ..settings import AugmentSettings

NUMBERS = 11
KEPT_AREA, KEPT_RATIO = (0.2, 1.0), (3 / 4, 4 / 3)
SHRUNK_SIDE = 0.2, 1.0
BLUR_SIGMA = 0.005, 0.025  # of the side
# In the order of DALI's INTERP_NN, INTERP_LINEAR, INTERP_CUBIC and INTERP_LANCZOS3, which count from 0.
FILTERS = cv2.INTER_NEAREST_EXACT, cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_LANCZOS4

DEGRADATION = np.dtype(
    [
        ("kept", "<i4", 4),  # top, left, bottom and right of what is not blacked out
        ("side", "<i4"),  # that the image is shrunk to
        ("filters", "<i4", 2),  # indices of FILTERS, for shrinking and for enlarging
        ("sigma", "<f4"),
        ("taps", "<i4"),  # of the blur; 1 is none
    ]
)


def draw_degradations(augment: AugmentSettings, side: int, numbers: np.ndarray) -> np.ndarray:
    """Return a `DEGRADATION` for each column of `NUMBERS` uniform numbers."""
    blackout, area, ratio, shrink, scale, blur, sigma = numbers[:7]
    place, filters = numbers[7:9], numbers[9:11]
    drawn = np.empty(len(area), DEGRADATION)

    stretch = np.exp(_between(np.log(KEPT_RATIO), ratio) / 2)
    extent = np.sqrt(_between(KEPT_AREA, area)) * [1 / stretch, stretch]
    extent = np.where(blackout < augment.blackout, np.rint(extent * side).clip(1, side), side)
    corner = np.floor(place * (side - extent + 1))
    drawn["kept"] = np.concatenate([corner, corner + extent]).T

    is_shrunk = shrink < augment.low_resolution
    drawn["side"] = np.where(is_shrunk, np.ceil(_between(SHRUNK_SIDE, scale) * side), side)
    drawn["filters"] = (filters * len(FILTERS) * is_shrunk).T

    drawn["sigma"] = _between(BLUR_SIGMA, sigma) * side
    drawn["taps"] = np.where(blur < augment.blur, 2 * np.ceil(3 * drawn["sigma"]) + 1, 1)
    return drawn


def degrade(image: np.ndarray, drawn: np.void) -> np.ndarray:
    """Apply one `DEGRADATION` to a square image."""
    fields: Any = drawn.item()
    (top, left, bottom, right), small, (down, up), sigma, taps = fields
    side = len(image)
    if bottom - top < side or right - left < side:
        borders = top, side - bottom, left, side - right
        image = cv2.copyMakeBorder(image[top:bottom, left:right], *borders, cv2.BORDER_CONSTANT)
    if small < side:
        image = cv2.resize(image, (small, small), interpolation=FILTERS[down])
        image = cv2.resize(image, (side, side), interpolation=FILTERS[up])
    return cv2.GaussianBlur(image, (taps, taps), sigma) if taps > 1 else image


def black_bars(drawn: np.ndarray, side: int) -> list[np.ndarray]:
    """Return the anchors and shapes of the four rectangles around each kept box, for DALI's `erase`."""
    top, left, bottom, right = drawn["kept"].T
    zero, whole = np.zeros_like(top), np.full_like(top, side)
    anchors = zero, zero, zero, zero, bottom, zero, zero, right
    shapes = top, whole, whole, left, side - bottom, whole, whole, side - right
    return [np.stack(each, axis=1).astype(np.float32) for each in (anchors, shapes)]


def _between(limits: tuple[float, float] | np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return np.interp(numbers, (0, 1), limits)
