"""The images of the set to clean, and those of benchmarks."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...data.dataset import Dataset
from ...data.forgotten import without_forgotten
from ...data.open_images import open_images
from ...data.photos.image_set import ImageFiles, ImageSet
from ...data.photos.images import CorruptImage
from ...data.photos.names import NOBODY
from ...data.photos.reading import Reading
from ...data.record_images import Records
from ...runtime.errors import InputError
from ..several_sets import JoinedImages, joined, readings_of

ADDED_ENDING = re.compile(r"@.*|~[0-9]+$")  # as joining sets and separating images add to a name


class SetsToClean:
    """One set or several as `images`, in the order of their labels. An index there is a *position*."""

    def __init__(self, paths: Sequence[Path], reading: Reading, out: Path) -> None:
        sets, fingerprints = [], []
        for path, own in zip(paths, readings_of(paths, reading), strict=True):
            sets.append(images := _with_numbered_records(open_images(path, own, people=True)))
            fingerprints.append(_fingerprint(images, own))
        self.images = _by_label(without_forgotten(joined(sets), out))
        self.fingerprint = " ".join(fingerprints)
        self.sources = [source for images in sets for source in images.sources()]


def naming_precedence(images: ImageSet) -> np.ndarray | None:
    """Return a number for each label of joined sets, of which the lowest names a person with several.

    Real names come first, then names with digits, then bare numbers. Among equals the earlier set does.
    """
    if not isinstance(images.store, JoinedImages):
        return None
    names = (ADDED_ENDING.sub("", name) for name in images.people)
    kinds = (any(map(str.isdigit, name)) + (not any(map(str.isalpha, name))) for name in names)
    by_kind = np.fromiter(kinds, np.int64) * len(images.store.starts)
    sets = np.zeros_like(by_kind)
    sets[images.labels] = np.searchsorted(images.store.starts, images.rows, side="right")
    return by_kind + sets


def names_digest(images: ImageSet) -> str:
    """Return a digest of what decisions.csv calls the images and their people."""
    digest = hashlib.sha256(ascii(list(images.people)).encode() + images.labels.tobytes())
    for name in images.names():
        digest.update(os.fsencode(name) + b"\0")
    return digest.hexdigest()


class Benchmarks(JoinedImages):
    """The images of all benchmarks, one after another. Only their faces count, so they need no labels."""

    def __init__(self, paths: Sequence[Path], reading: Reading) -> None:
        sets, self.fingerprints = list[ImageSet](), list[str]()
        for path in paths:
            try:
                images = open_images(path, replace(reading, images=None, person_depth=None))
            except InputError as error:
                raise InputError(f"--against {error}") from error
            if isinstance(images.store, Records):
                sets.append(_by_label(_with_numbered_records(images)))
                self.fingerprints.append(images.store.dataset.fingerprint)
            else:
                sets.append(images)
                digests = (_digest(images, at) for at in range(len(images)))
                self.fingerprints.append(hashlib.sha256(b"".join(digests)).hexdigest())
        super().__init__(sets, [f"{images.path.name}: " for images in sets])


def _fingerprint(images: ImageSet, reading: Reading) -> str:
    """Return a digest of a set's contents and labels."""
    if isinstance(images.store, ImageFiles):
        return Dataset([images.path], (), reading).fingerprint
    if isinstance(images.store, Records):
        return images.store.dataset.fingerprint
    return images.fingerprint(range(len(images)))


def _with_numbered_records(images: ImageSet) -> ImageSet:
    store = images.store
    return replace(images, store=replace(store, by_key_alone=True)) if isinstance(store, Records) else images


def _by_label(images: ImageSet) -> ImageSet:
    """Sort a set by its labels. Records without a valid one come last, as an identity with no name."""
    if (is_corrupt := images.labels == NOBODY).any():
        labels = np.where(is_corrupt, np.int32(len(images.people)), images.labels)
        images = replace(images, labels=labels, people=[*images.people, ""])
    return images.take(images.labels.argsort(kind="stable"))


def _digest(images: ImageSet, at: int) -> bytes:
    try:
        return hashlib.sha256(images.read(at)).digest()
    except CorruptImage:
        return b"corrupt"
