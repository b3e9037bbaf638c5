"""The demo's photos of synthetic people. They show that training works, and no more."""

from pathlib import Path

import numpy as np

from ..data.photos.images import encode_jpeg
from ..data.synthetic_faces import Person
from ..data.synthetic_photos import render_photo
from ..runtime.progress import tracked

MIDDLE_TONE = 150


def write_photos(out: Path, *, people: int, photos_each: int) -> None:
    """Write one folder per identity, of photos that still need aligning."""
    for label in tracked(range(people), "Rendering synthetic photos", people):
        person, folder = Person(rng := _generator(label)), out / f"person_{label:04}"
        folder.mkdir(parents=True)
        for shot in range(photos_each):
            (folder / f"{shot}.jpg").write_bytes(encode_jpeg(render_photo(person, rng)[0]))


def skin_tone(name: str) -> float:
    """Return the mean of R, G and B of the skin of the person in a folder that `write_photos` made."""
    return float(Person(_generator(int(name.removeprefix("person_")))).skin.mean())


def _generator(label: int) -> np.random.Generator:
    return np.random.default_rng([0, 0, label])
