"""An aligned set's stamps.npy, by which `svface align --update` knows the photos that have not changed."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

STAMPS_FILE = "stamps.npy"
DIGEST = np.dtype("S16")
PHOTO_STAMP = np.dtype([("path", DIGEST), ("stamp", DIGEST), ("content", DIGEST), ("points", DIGEST)])
"""Digests of a photo's path; of that with its size, dates and landmarks; of its file; of its landmarks."""


def short_digest(data: bytes) -> bytes:
    """Return a `DIGEST` as NumPy gives it back, without zeros at its end."""
    return hashlib.blake2b(data, digest_size=DIGEST.itemsize).digest().rstrip(b"\0")


def path_digests(paths: Iterable[str]) -> np.ndarray:
    return np.fromiter((short_digest(os.fsencode(path)) for path in paths), DIGEST)


def read_stamps(folder: Path) -> np.ndarray:
    """Return a set's stamps. It has none if an earlier release wrote it, or if their file is damaged."""
    with suppress(OSError, ValueError, EOFError):
        if (stamps := np.load(folder / STAMPS_FILE, mmap_mode="r")).dtype == PHOTO_STAMP:
            return np.asarray(stamps)
    return np.empty(0, PHOTO_STAMP)


def copy_stamps(folder: Path, to: Path, without: Iterable[str]) -> None:
    """Copy a set's stamps to the folder `to`, but for those of the photos at the paths `without`."""
    stamps = read_stamps(folder)
    np.save(to / STAMPS_FILE, stamps[~np.isin(stamps["path"], path_digests(without))])


class DigestIndex:
    """Finds digests in an array of them."""

    def __init__(self, digests: np.ndarray) -> None:
        self._order = np.append(digests.argsort(kind="stable"), -1)
        self._sorted = np.append(digests[self._order[:-1]], np.zeros(1, DIGEST))

    def find(self, digests: np.ndarray) -> np.ndarray:
        """Return the first place of each digest, or -1. An empty digest is never found."""
        at = self._sorted[:-1].searchsorted(digests)
        return np.where((self._sorted[at] == digests) & (digests != b""), self._order[at], -1)
