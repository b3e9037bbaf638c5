"""Who each class of a run is, as digests, so that a later run or command can find a person's class."""

import hashlib
import re
import zipfile
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ..runtime.errors import InputError
from ..runtime.files import atomic
from ..runtime.stored import refuse_newer
from .dataset import Dataset
from .photos.names import plain_name

FORMAT = 1
NO_NAME, NO_CLASS = 0, -1
NUMBER_OR_BLANK = re.compile(r"(\d+([~@].+)?)?")  # also with what `clean` and `pack` add to keep labels apart


def name_key(name: str) -> int:
    """Return the 64-bit digest of a person's name, or `NO_NAME` for a number or a blank."""
    if NUMBER_OR_BLANK.fullmatch(name := plain_name(name)):
        return NO_NAME
    return int.from_bytes(hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:8])


class ClassKeys(NamedTuple):
    """Two 64-bit keys for each class of a data set. A run stores them as classes.npz."""

    fingerprint: str
    names: np.ndarray
    """The `name_key` of each class."""
    labels: np.ndarray
    """The first 64 bits of its set's digest plus its label there, which holds while that set is unchanged."""

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        names, labels = np.zeros((2, dataset.num_classes), np.uint64)
        for each in reversed(dataset.sets):  # a class that joins several has the keys of the first
            kept = np.flatnonzero(each.classes[:-1] != NO_CLASS)[::-1]
            classes = each.classes[kept]
            labels[classes] = kept.astype(np.uint64) + each.source.index.digest[:8].view(">u8")
            if each.source.has_names():
                names[classes] = np.fromiter(map(name_key, each.source.names()), np.uint64)[kept]
        return cls(dataset.fingerprint, names, labels)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Read what `write` stored. Return None if the file is missing or damaged."""
        try:
            with np.load(path) as stored:
                refuse_newer(path, "class keys", stored["format"], FORMAT)
                return cls(str(stored["fingerprint"]), stored["names"], stored["labels"])
        except (FileNotFoundError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            return None
        except OSError as error:
            raise InputError(f"{path}: cannot be read ({error.strerror}). Check its access.") from error

    def write(self, path: Path) -> None:
        with atomic(path) as draft:
            np.savez(draft, format=FORMAT, **self._asdict())

    def has_name(self, name: str) -> bool:
        """Return whether a class has this person's name. Numbers are not names."""
        return (key := name_key(name)) != NO_NAME and bool((self.names == np.uint64(key)).any())

    def classes_in(self, other: "ClassKeys") -> np.ndarray:
        """Return the class in `other` of each of these classes, or `NO_CLASS`.

        That is the same label of the same set, or else a name that each side has exactly once.
        """
        found = np.full(len(self.names), NO_CLASS)
        for keys in (self.names, other.names), (self.labels, other.labels):
            (ours, here), (theirs, there) = map(_unambiguous, keys)
            _, at_ours, at_theirs = np.intersect1d(ours, theirs, assume_unique=True, return_indices=True)
            found[here[at_ours]] = there[at_theirs]
        return found


def _unambiguous(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys that occur once, and where they stand."""
    values, places, counts = np.unique(keys, return_index=True, return_counts=True)
    is_single = (counts == 1) & (values != NO_NAME)
    return values[is_single], places[is_single]
