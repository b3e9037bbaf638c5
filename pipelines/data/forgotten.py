"""forgotten.json: whom `svface forget` has erased from a set or a gallery, so that they do not return.

It holds salted hashes, and so no name or path. Whoever guesses one can check the guess.
"""

import hashlib
import logging
import os
import secrets
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from ..runtime.errors import InputError
from ..runtime.stored import is_absent, read_stored
from .photos.image_set import ImageSet
from .photos.names import NOBODY, composed, plain_name

log = logging.getLogger(__name__)

FORGOTTEN, VERSION = "forgotten.json", 1


class Forgotten(BaseModel):
    version: int = VERSION
    salt: str = Field(default_factory=lambda: secrets.token_hex(16))
    people: set[str] = set()
    images: set[str] = set()
    files: set[str] = set()
    """Of the digests by which a photo that has moved is known: of its file, or in a gallery its pixels."""

    def has_person(self, name: str) -> bool:
        return self._hash(plain_name(name)) in self.people

    def has_image(self, name: str) -> bool:
        return self._hash(composed(name)) in self.images

    def has_file(self, digest: bytes) -> bool:
        return self._hash(digest.hex()) in self.files

    def add(self, people: Iterable[str], images: Iterable[str], files: Iterable[bytes] = ()) -> None:
        self.files |= {self._hash(digest.hex()) for digest in files}
        self.people |= {self._hash(plain_name(name)) for name in people}
        self.images |= {self._hash(composed(name)) for name in images}

    def _hash(self, text: str) -> str:
        return hashlib.sha256(self.salt.encode() + os.fsencode(text)).hexdigest()[:32]


def read_forgotten(folder: Path) -> Forgotten:
    """Return whom a set has forgotten, which may be nobody."""
    if is_absent(file := folder / FORGOTTEN):
        return Forgotten()
    remedy = "Restore it, or erased people could return."
    return read_stored(file, "erasure record", VERSION, Forgotten.model_validate, remedy)


def without_forgotten(
    images: ImageSet, out: Path, name_in_out: Callable[[ImageSet, int], str] = ImageSet.name
) -> ImageSet:
    """Return labelled images without the people and the images that were erased from `out`."""
    forgotten = read_forgotten(out)
    if not (forgotten.people or forgotten.images):
        return images
    # The extra last entry serves the label NOBODY.
    stays = np.array([not forgotten.has_person(name) for name in images.people] + [True])
    kept = stays[images.labels]
    kept &= ~np.fromiter((forgotten.has_image(name_in_out(images, at)) for at in range(len(kept))), bool)
    strays = [name for name in images.without_person if not forgotten.has_image(name)]
    if kept.all() and len(strays) == len(images.without_person):
        return images
    log.warning(
        "%s: still has %d image(s) that `svface forget` erased from %s, and they are left out. Delete them. "
        "If their people have agreed again, delete %s instead.",
        images.path, (~kept).sum() + len(images.without_person) - len(strays), out, out / FORGOTTEN,
    )  # fmt: skip
    if not kept.any():
        raise InputError(f"{images.path}: has only images that were erased from {out}. Add other people.")
    images = images.take(np.flatnonzero(kept))
    used = np.unique(images.labels[images.labels != NOBODY])
    labels = np.where(images.labels == NOBODY, NOBODY, used.searchsorted(images.labels)).astype(np.int32)
    people = [images.people[label] for label in used.tolist()]
    return replace(images, labels=labels, people=people, without_person=strays)
