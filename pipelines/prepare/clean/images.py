"""The images of the set to clean, and those of benchmarks."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...data.dataset import Dataset
from ...data.open_images import open_images
from ...data.photos.image_set import ImageFiles, ImageSet
from ...data.photos.images import CorruptImage
from ...data.photos.names import NOBODY
from ...data.photos.reading import Reading
from ...data.record_images import Records
from ...runtime.errors import InputError


class NumberedRecords(Records):
    """Records as decisions.csv names them: by their photos, or else by their keys alone."""

    def keyed_name(self, row: int) -> str:
        return str(self.dataset.sources[0].key(row))


def open_to_clean(path: Path, reading: Reading) -> tuple[ImageSet, str]:
    """Return a set in the order of its labels, and the fingerprint of its contents and labels.

    An image's index in that order is its *position*.
    """
    images = open_images(path, reading, people=True)
    if isinstance(images.store, ImageFiles):
        return _by_label(images), Dataset([path], (), reading).fingerprint
    if isinstance(images.store, Records):
        return _by_label(images), images.store.dataset.fingerprint
    return _by_label(images), images.fingerprint(range(len(images)))


def names_digest(images: ImageSet) -> str:
    """Return a digest of what decisions.csv calls the images and their people."""
    digest = hashlib.sha256(ascii(list(images.people)).encode() + images.labels.tobytes())
    for at in range(len(images)):
        digest.update(os.fsencode(images.name(at)) + b"\0")
    return digest.hexdigest()


class Benchmarks:
    """The images of all benchmarks, one after another. Only their faces count, so they need no labels."""

    def __init__(self, paths: Sequence[Path], reading: Reading) -> None:
        self.each, self.fingerprints = list[ImageSet](), list[str]()
        for path in paths:
            try:
                images = open_images(path, replace(reading, images=None, person_depth=None))
            except InputError as error:
                raise InputError(f"--against {error}") from error
            if isinstance(images.store, Records):
                self.each.append(_by_label(images))
                self.fingerprints.append(images.store.dataset.fingerprint)
            else:
                self.each.append(images)
                digests = (_digest(images, at) for at in range(len(images)))
                self.fingerprints.append(hashlib.sha256(b"".join(digests)).hexdigest())

    def name(self, index: int) -> str:
        images, at = self._locate(index)
        return f"{images.path.name}: {images.name(at)}"

    def read(self, index: int) -> bytes:
        images, at = self._locate(index)
        return images.read(at)

    def _locate(self, index: int) -> tuple[ImageSet, int]:
        for images in self.each:
            if index < len(images):
                return images, index
            index -= len(images)
        raise IndexError(index)


def _by_label(images: ImageSet) -> ImageSet:
    """Sort a set. Records without a valid label come last, as one more identity that has no name."""
    if isinstance(images.store, Records):
        images = replace(images, store=NumberedRecords(images.store.dataset))
    if (is_corrupt := images.labels == NOBODY).any():
        labels = np.where(is_corrupt, np.int32(len(images.people)), images.labels)
        images = replace(images, labels=labels, people=[*images.people, ""])
    return images.take(images.labels.argsort(kind="stable"))


def _digest(images: ImageSet, at: int) -> bytes:
    try:
        return hashlib.sha256(images.read(at)).digest()
    except CorruptImage:
        return b"corrupt"
