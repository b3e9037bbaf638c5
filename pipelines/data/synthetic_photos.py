"""A data set of synthetic faces, for the demo and for tests. It shows that training works, and no more."""

import cv2
import numpy as np

from .synthetic_faces import Person, draw_face

SIDE, PHOTO_SIDE = 112, 160


def render_photo(person: Person, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw an RGB photo with a face of any size, tilt and place, and return it with its landmarks."""
    image = backdrop(PHOTO_SIDE, PHOTO_SIDE, rng)
    placement = cv2.getRotationMatrix2D((56, 72), rng.normal(0, 9), rng.uniform(0.6, 1.0))
    placement[:, 2] = placement[:, 2] + PHOTO_SIDE / 2 - (56, 66) + rng.uniform(-22, 22, 2)
    landmarks = draw_face(image, person, placement, rng)
    return photograph(image, rng), landmarks


def render_crop(person: Person, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw an RGB crop and return it with its landmarks, as far off the template as a detector's are."""
    image = backdrop(SIDE, SIDE, rng)
    placement = cv2.getRotationMatrix2D((56, 72), rng.normal(0, 3), rng.uniform(0.95, 1.05))
    placement[:, 2] = placement[:, 2] + rng.normal(0, 1.2, 2)
    landmarks = draw_face(image, person, placement, rng)
    return photograph(image, rng), landmarks


def stranger_crops(count: int) -> list[np.ndarray]:
    """Return a crop each of so many people, who are the same in every call."""
    rng = np.random.default_rng(0)
    return [render_crop(Person(rng), rng)[0] for _ in range(count)]


def backdrop(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """Draw a background of patches of colour, out of focus."""
    cells = rng.integers(2, 7)
    patches = (
        rng.uniform(0, 255, 3) + rng.normal(0, 45, (cells, cells, 1)) + rng.normal(0, 20, (cells, cells, 3))
    )
    return cv2.resize(patches.clip(0, 255).astype(np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)


def photograph(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add what light and a camera do: shadows, exposure, a colour cast, haze, blur and noise."""
    exposure = rng.uniform(0.65, 1.1) * rng.normal(1, 0.06, 3)
    light = (rng.uniform(0.65, 1.3, (3, 3, 1)) * exposure).astype(np.float32)
    lit = cv2.multiply(image, cv2.resize(light, image.shape[1::-1]), dtype=cv2.CV_8U)
    blurred = cv2.GaussianBlur(lit, (5, 5), rng.uniform(0.3, 1.3))
    noise = rng.integers(0, 256, image.shape, np.uint8)
    grain, haze = rng.uniform(0.015, 0.09), rng.uniform(-15, 30)
    return cv2.addWeighted(blurred, 1, noise, grain, haze - 128 * grain)
