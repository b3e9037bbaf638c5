"""Synthetic faces, drawn with OpenCV into any image, with their five landmarks.

Positions are in pixels of the 112x112 alignment template, with x counted from the face's midline.
"""

import cv2
import numpy as np
from numpy.typing import ArrayLike

MIDLINE, EYE_Y, NOSE_Y, MOUTH_Y = 56.0, 51.6, 71.7, 92.3
SUBPIXEL_BITS = 4
CIRCLE = np.array([(np.cos(angle), np.sin(angle)) for angle in np.linspace(0, 2 * np.pi, 32, endpoint=False)])
SPAN = np.linspace(-1, 1, 9)
ARCH = 1 - SPAN**2
# How far each part stands in front of the ears, which is how far it moves when the head turns.
EYE_DEPTH, NOSE_DEPTH, MOUTH_DEPTH = 14.0, 24.0, 16.0


class Person:
    """A synthetic person, invented at random: the features that all their images share. Colours are RGB."""

    def __init__(self, rng: np.random.Generator) -> None:
        between = rng.uniform
        self.skin = _mix((245, 208, 182), (124, 84, 62), between()) + rng.normal(0, 5, 3)
        self.hair = _mix(
            (32, 26, 24), rng.choice([(205, 170, 100), (170, 80, 40), (190, 190, 190)]), between()
        )
        self.iris = _mix((50, 30, 20), rng.choice([(70, 130, 200), (80, 150, 90), (150, 100, 40)]), between())
        self.lips = self.skin * _mix((0.85, 0.72, 0.72), (0.88, 0.4, 0.52), between())
        self.face_width = between(34, 45)
        self.chin_y = between(106, 117)
        self.jaw_taper = between(-0.1, 0.35)
        self.hairline_y = between(12, 33)
        self.parting = between(-0.3, 0.3)
        self.hair_length = between(40, 85)
        self.eye_x = between(15.5, 19.7)
        self.eye_size = between((6, 2.6), (9.5, 5.2))
        self.eye_slant = between(-0.2, 0.2)
        self.brow_height = between(7, 13)
        self.brow_weight = between(1.2, 5)
        self.brow_slant = between(-0.3, 0.3)
        self.nose_width = between(5, 11.5)
        self.mouth_width = between(12, 17)
        self.lip_height = between(1.8, 4.8)
        self.beard = rng.random() < 0.2
        self.moustache = rng.random() < 0.25
        self.moles = between((-26, 62), (26, 84), (rng.integers(3), 2))


class _Brush:
    """Draws flat shapes that stand at a depth on a head turned by (yaw, pitch) radians."""

    def __init__(self, image: np.ndarray, placement: np.ndarray, turn: np.ndarray) -> None:
        self.image = image
        self.plane = (placement[:, :2] * (np.cos(turn[0]), 1)).T
        self.origin = placement @ (MIDLINE, 0, 1)
        self.parallax = placement[:, :2] @ np.sin(turn)

    def project(self, points: ArrayLike, depth: float) -> np.ndarray:
        # The eyes are the pivot, as they are in an aligned photo.
        return np.dot(points, self.plane) + (self.origin + (depth - EYE_DEPTH) * self.parallax)

    def fill(self, outline: np.ndarray, colour: ArrayLike, depth: float = 0) -> None:
        points = (self.project(outline, depth) * 2**SUBPIXEL_BITS).astype(np.int32)
        cv2.fillPoly(self.image, [points], np.asarray(colour, float).tolist(), cv2.LINE_AA, SUBPIXEL_BITS)

    def oval(self, centre: ArrayLike, radii: ArrayLike, colour: ArrayLike, depth: float = 0) -> None:
        self.fill(CIRCLE * radii + centre, colour, depth)

    def band(self, x: np.ndarray, top: np.ndarray, low: np.ndarray, colour: ArrayLike, depth: float) -> None:
        self.fill(np.concatenate([(x, top), (x[::-1], low[::-1])], axis=1).T, colour, depth)


def draw_face(
    image: np.ndarray, person: Person, placement: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw `person` over RGB uint8 `image` in a random pose and expression, and return the [5, 2] landmarks.

    `placement` is the 2x3 affine map from the template to the image.
    """
    brush = _Brush(image, placement, turn=rng.uniform((-0.45, -0.2), (0.45, 0.2)))
    _draw_head(brush, person, rng)
    return np.vstack(
        [_draw_eyes(brush, person, rng), _draw_nose(brush, person), _draw_mouth(brush, person, rng)]
    )


def _draw_head(brush: _Brush, person: Person, rng: np.random.Generator) -> None:
    width, hair = person.face_width, person.hair * rng.uniform(0.8, 1.2)
    length = person.hair_length * rng.uniform(0.8, 1.2)
    brush.oval((0, length - 8), (width + rng.uniform(3, 10), length), hair * 0.85, -6)
    brush.oval((0, 150), (70, 44), rng.uniform(0, 255, 3), -4)  # clothes
    brush.oval((0, 106), (0.6 * width, 22), person.skin * 0.75)
    for side in (-1, 1):
        brush.oval((side * width, 60), (5, 10), person.skin * 0.88)

    x, y = CIRCLE.T
    outline = np.column_stack(
        [
            x * width * (1 - person.jaw_taper * y.clip(0) ** 2),
            55 + y * np.where(y > 0, person.chin_y - 55, 56),
        ]
    )
    brush.fill(outline, person.skin, 4)
    if person.beard:
        brush.fill(np.vstack([outline[y > 0.3], (0, 88)]), _mix(person.skin, hair, 0.7), 4)
    hairline = person.hairline_y + rng.uniform(-3, 3) + person.parting * width * SPAN + 18 * SPAN**4
    brush.band(SPAN * (width + 1), 34 - 42 * np.sqrt(ARCH), hairline, hair, 4)
    for mole in person.moles:
        brush.oval(mole, 1.3, person.skin * 0.45, EYE_DEPTH)
    if rng.random() < 0.2:  # a cap
        brim = rng.uniform(24, 34) - 5 * ARCH
        brush.band(SPAN * (width + 8), 24 - 40 * np.sqrt(ARCH), brim, rng.uniform(0, 255, 3), 4)


def _draw_eyes(brush: _Brush, person: Person, rng: np.random.Generator) -> np.ndarray:
    width, height = person.eye_size * (1, rng.uniform(0.7, 1.15))
    gaze, brow_y = rng.uniform(-2, 2), EYE_Y - person.brow_height + rng.uniform(-1.5, 1.5)
    for side in (-1, 1):
        centre = side * person.eye_x
        x, middle = centre + side * width * SPAN, EYE_Y + person.eye_slant * width * SPAN
        lid = middle - height * ARCH
        brush.oval((centre, EYE_Y - 1), (width + 2, height + 3), person.skin * 0.88, EYE_DEPTH)
        brush.band(x, lid, middle + height * ARCH, (236, 232, 228), EYE_DEPTH)
        brush.oval((centre + gaze, EYE_Y), (3.3, min(3.3, height)), person.iris, EYE_DEPTH)
        brush.oval((centre + gaze, EYE_Y), 1, (12, 12, 12), EYE_DEPTH)
        brush.band(x, lid - 0.4, lid, person.skin * 0.3, EYE_DEPTH)
        brow = brow_y + person.brow_slant * 10 * SPAN - 1.5 * ARCH
        top = brow - person.brow_weight * (0.4 + 0.6 * ARCH)
        brush.band(centre + side * (width + 2) * SPAN, top, brow, person.hair * 0.6, EYE_DEPTH)
    return brush.project([(-person.eye_x, EYE_Y), (person.eye_x, EYE_Y)], EYE_DEPTH)


def _draw_nose(brush: _Brush, person: Person) -> np.ndarray:
    width = person.nose_width
    bridge = np.array([(-2, EYE_Y + 2), (2, EYE_Y + 2), (width, NOSE_Y + 2), (-width, NOSE_Y + 2)])
    brush.fill(bridge, person.skin * 0.9, MOUTH_DEPTH + 2)
    brush.oval((0, NOSE_Y + 2), (width, 4), person.skin * 0.78, MOUTH_DEPTH + 3)
    for side in (-1, 1):
        brush.oval(
            (side * 0.55 * width, NOSE_Y + 3.5), (0.22 * width, 1), person.skin * 0.35, MOUTH_DEPTH + 3
        )
    brush.oval((0, NOSE_Y - 1), (0.4 * width, 3), person.skin * 1.04, NOSE_DEPTH)
    return brush.project([(0, NOSE_Y)], NOSE_DEPTH)


def _draw_mouth(brush: _Brush, person: Person, rng: np.random.Generator) -> np.ndarray:
    smile, gap = rng.uniform(-1.5, 4), max(0.0, rng.uniform(-3, 4.5))
    x = SPAN * (person.mouth_width + 0.3 * smile)
    upper = MOUTH_Y + (smile - gap / 2) * ARCH
    lower, lip = upper + gap * ARCH, person.lip_height * np.sqrt(ARCH)
    if person.moustache:
        brush.band(1.15 * x, MOUTH_Y - 3 - 9 * np.sqrt(ARCH), upper - lip - 1, person.hair * 0.7, MOUTH_DEPTH)
    brush.band(x, upper - 0.8 * lip, lower + lip, person.lips, MOUTH_DEPTH)
    brush.band(x, upper, lower, (232, 228, 218) if gap > 1.5 else person.lips * 0.4, MOUTH_DEPTH)
    return brush.project([(x[0], MOUTH_Y), (x[-1], MOUTH_Y)], MOUTH_DEPTH)


def _mix(first: ArrayLike, second: ArrayLike, share: float) -> np.ndarray:
    return np.multiply(first, 1 - share) + np.multiply(second, share)
