"""Synthetic occlusion: face masks, sunglasses and other objects, drawn over a face by its landmarks.

The labels stay as they are, so the detector learns to find a covered face and to place its hidden landmarks.
"""

from typing import NamedTuple

import cv2
import numpy as np

from .rng import Rng

MASK_SHARE, SUNGLASSES_SHARE = 0.8, 0.05  # the rest are objects such as a hand or a microphone
MASK_COLOURS = np.array(
    [(150, 195, 225), (110, 170, 215), (160, 210, 200), (235, 235, 238), (225, 228, 235), (25, 25, 30)]
)
FRACTION_BITS = 4  # of the coordinates that OpenCV draws with
CIRCLE = np.exp(2j * np.pi * np.arange(16) / 16)


class _Face(NamedTuple):
    """A face's landmarks as x + iy in its own frame, where its box spans -1 to 1 and y points to the chin."""

    eyes: np.ndarray
    nose: complex
    mouth: np.ndarray


def occlude(pixels: np.ndarray, box: np.ndarray, landmarks: np.ndarray, rng: Rng) -> None:
    """Cover a part of one face in place. `box` may reach beyond the image."""
    centre, half = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]) / 2
    corner = np.maximum(centre - 1.5 * half.max(), 0).astype(int)
    right, bottom = np.maximum(centre + 1.5 * half.max(), 0).astype(int)
    region = pixels[corner[1] : bottom, corner[0] : right]
    points = (landmarks - centre) @ np.array([1, 1j])
    down = points[3:].mean() - points[:2].mean()
    if not region.size or not down:
        return
    roll = down / abs(down) / 1j
    points = (points / roll).real / half[0] + 1j * (points / roll).imag / half[1]
    face = _Face(points[:2], points[2], points[3:])

    def in_region(outline: np.ndarray) -> np.ndarray:
        placed = (outline.real * half[0] + 1j * outline.imag * half[1]) * roll
        xy = np.column_stack([placed.real, placed.imag]) + centre - corner - 0.5
        return np.round(xy * 2**FRACTION_BITS).astype(np.int32)

    kind, straps = rng.uniform(), list[np.ndarray]()
    if kind < MASK_SHARE:
        outline, straps = _mask(face, rng)
        outlines, colour = [outline], _mask_colour(rng)
    elif kind < MASK_SHARE + SUNGLASSES_SHARE:
        lens = CIRCLE.real * rng.uniform(0.3, 0.45) + 1j * CIRCLE.imag * rng.uniform(0.15, 0.25)
        outlines, straps = [eye + lens for eye in face.eyes], [face.eyes]
        colour = np.full(3, rng.uniform(5, 60))
    else:
        outlines, colour = [_occluder_outline(rng)], _any_colour(rng)
        if rng.chance(0.5):
            colour = np.array(cv2.mean(region)[:3])
    opacity = np.zeros(region.shape[:2], np.uint8)
    for outline in outlines:
        cv2.fillPoly(opacity, [in_region(outline)], 255, cv2.LINE_AA, FRACTION_BITS)
    for strap in straps:
        width = max(round(half[0] / 30), 1)
        cv2.polylines(opacity, [in_region(strap)], False, 200, width, cv2.LINE_AA, FRACTION_BITS)
    weights = cv2.GaussianBlur(opacity, (3, 3), rng.uniform(0.3, 1.0)).astype(np.float32) / 255
    region[:] = cv2.blendLinear(_fabric(region, colour, rng), region, weights, 1 - weights)


def _mask(face: _Face, rng: Rng) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the outline and straps of a mask that reaches from the nose, or below it, to the chin."""
    eyes, mouth = face.eyes.mean(), face.mouth.mean()
    top = eyes + (face.nose - eyes) * rng.uniform(0.0, 0.75)
    if rng.chance(0.08):
        top = (face.nose + mouth) / 2
    cheek = top.imag + rng.uniform(0.02, 0.3)
    chin = complex(0.6 * mouth.real, rng.uniform(0.95, 1.35))
    sides, straps, bulge = [], [], rng.uniform(0, 0.5)
    for side in -1, 1:
        # A turned head shows more of one cheek, and the mask ends before that ear.
        turned_away = max(-side * face.nose.real, 0)
        edge = side * (rng.uniform(0.88, 1.05) - turned_away * rng.uniform(0.1, 0.7))
        upper = complex(edge, cheek + rng.uniform(-0.06, 0.06))
        jaw = complex(
            edge * rng.uniform(0.75, 1.05) + bulge * face.nose.real, rng.uniform(0.5, 0.8) * chin.imag
        )
        bridge = top + side * rng.uniform(0.08, 0.35) + 1j * rng.uniform(0, 0.06)
        corner = complex(chin.real + (edge - chin.real) * rng.uniform(0.4, 0.65), chin.imag - 0.12)
        sides.append([bridge, upper, jaw, corner])
        straps.append(np.array([upper, complex(1.08 * side, eyes.imag + rng.uniform(0, 0.2))]))
    return np.array([top, *sides[0], chin, *sides[1][::-1]]), straps if rng.chance(0.7) else []


def _occluder_outline(rng: Rng) -> np.ndarray:
    """Return an uneven ellipse that reaches into the face from its edge."""
    centre = rng.uniform(0.5, 1.0) * np.exp(2j * np.pi * rng.uniform())
    shape = CIRCLE.real * rng.uniform(0.5, 0.9) + 1j * CIRCLE.imag * rng.uniform(0.25, 0.6)
    bumps = np.array([rng.uniform(0.85, 1.15) for _ in CIRCLE])
    return centre + shape * bumps * np.exp(1j * np.pi * rng.uniform())


def _mask_colour(rng: Rng) -> np.ndarray:
    usual = MASK_COLOURS[rng.choice(np.arange(len(MASK_COLOURS)))]
    return usual if rng.chance(0.7) else _any_colour(rng)


def _any_colour(rng: Rng) -> np.ndarray:
    grey, saturation = rng.uniform(20, 220), rng.uniform()
    return np.array([grey + saturation * (rng.uniform(0, 255) - grey) for _ in range(3)])


def _fabric(region: np.ndarray, colour: np.ndarray, rng: Rng) -> np.ndarray:
    """Paint `colour` in the light of the scene, with soft shadows, pleats and sometimes a printed pattern."""
    size = region.shape[1::-1]

    def noise(rows: int, columns: int, channels: int = 1) -> np.ndarray:
        cells = rng.array(rows * columns * channels).reshape(rows, columns, channels).astype(np.float32)
        return cv2.resize(2 * cells - 1, size, interpolation=cv2.INTER_CUBIC).reshape(*size[::-1], channels)

    light = np.clip(np.mean(cv2.mean(region)[:3]) / 110, 0.5, 1.05) * rng.uniform(0.85, 1.1)
    shade = 1 + rng.uniform(0.05, 0.25) * noise(5, 5) + rng.uniform(0, 0.14) * noise(36, 5)
    fabric = (light * colour).astype(np.float32) * shade
    if rng.chance(0.2):
        cells = int(rng.log_uniform(10, 48))
        fabric += rng.uniform(30, 120) * noise(cells, cells, 3 if rng.chance(0.5) else 1)
    return fabric.clip(0, 255).astype(np.uint8)
