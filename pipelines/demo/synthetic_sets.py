"""Data sets of synthetic faces, for the demo and for tests. They show that training works, and no more."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from ..data.formats.bin_file import write_bin
from ..data.formats.recordio import write_recordio
from ..data.photos.images import encode_jpeg
from ..data.synthetic_faces import Person
from ..data.synthetic_photos import TRAINING, UNSEEN, render_crop, render_photo
from ..runtime.errors import InputError
from ..runtime.progress import progress

MIDDLE_TONE = 150


def write_synthetic(
    out: Path, *, people: int, images_each: int, pairs: int, seed: int = 0
) -> tuple[Path, Path]:
    """Write the RecordIO set `out/train`, and `out/synthetic.bin` with pairs of other people."""
    if min(people, images_each) < 1 or pairs < 20:
        raise InputError(
            f"{out}: cannot render {people} people with {images_each} images each and {pairs} pairs. "
            "Ask for at least one image and at least 20 pairs: one of each kind in each of ten folds."
        )
    train, verification = out / "train", out / "synthetic.bin"
    with progress("Rendering synthetic faces", people * images_each + 2 * pairs) as advance:

        def shoot(person: Person, rng: np.random.Generator) -> bytes:
            advance(1)
            crop = cv2.cvtColor(render_crop(person, rng)[0], cv2.COLOR_RGB2BGR)
            return cv2.imencode(".jpg", crop, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()

        def records() -> Iterator[tuple[int, bytes]]:
            for label in range(people):
                person = Person.invent(rng := _generator(seed, label))
                yield from ((label, shoot(person, rng)) for _ in range(images_each))

        write_recordio(train, records())
        rng = np.random.default_rng([seed, UNSEEN])
        same = [pair % 2 == 0 for pair in range(pairs)]
        images = []
        for genuine in same:
            person = Person.invent(rng)
            images += [shoot(person, rng), shoot(person if genuine else Person.invent(rng), rng)]
        write_bin(verification, images, same)
    return train, verification


def write_photos(out: Path, *, people: int, photos_each: int, seed: int = 0) -> None:
    """Write one folder per identity, of photos that still need aligning."""
    with progress("Rendering synthetic photos", people) as advance:
        for label in range(people):
            person, folder = Person.invent(rng := _generator(seed, label)), out / f"person_{label:04}"
            folder.mkdir(parents=True)
            for shot in range(photos_each):
                (folder / f"{shot}.jpg").write_bytes(encode_jpeg(render_photo(person, rng)[0]))
            advance(1)


def skin_tone(name: str, seed: int = 0) -> float:
    """Return the mean of R, G and B of the skin of the person in a folder that `write_photos` made."""
    return float(Person.invent(_generator(seed, int(name.removeprefix("person_")))).skin.mean())


def _generator(seed: int, label: int) -> np.random.Generator:
    return np.random.default_rng([seed, TRAINING, label])
