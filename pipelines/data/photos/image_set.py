"""`ImageSet`, the one type for the images of a folder, a list or a packed set, and its stores."""

import hashlib
import itertools
import os
import sys
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from ...runtime.errors import InputError
from ...runtime.outages import Patience, raise_if_outage
from .images import CorruptImage, decode_image, is_photo_name, read_image_file
from .names import plain_name

SAMPLED_FILES = 32
MISSING = b"missing"
NAMED_PROBLEMS = 5


class ImageStore(ABC):
    """A store of encoded images, each in a numbered row. Its methods are safe in threads."""

    @abstractmethod
    def name(self, row: int) -> str:
        """Return the name that leads back to an image, such as its path below a folder."""

    @abstractmethod
    def read(self, row: int, was_there: bool) -> bytes:
        """Return an image's file, or raise `CorruptImage`. The loss of one that `was_there` is an outage."""

    def describe(self, row: int) -> str:
        """Return where the user finds an image, for messages."""
        return self.name(row)

    @abstractmethod
    def stamp(self, row: int, was_there: bool) -> bytes:
        """Return something short that changes whenever an image does, or `MISSING`."""


@dataclass(frozen=True)
class ImageSet:
    """Images with their names and people. It reads none until asked, and has no object for each."""

    path: Path
    """The folder, list or set that the user gave."""
    store: ImageStore
    rows: range | np.ndarray
    """Each image's row in the store."""
    labels: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    """Each image's index into `people`, if those were asked for. A corrupt record can have `NOBODY`."""
    people: Sequence[str] = ()
    are_crops: bool = False
    """Whether the images are known to be aligned already, which is never known of files."""
    landmarks: np.ndarray | None = None
    """Each row's five points, [rows, 5, 2], for a benchmark whose images have yet to be aligned."""
    lines: Sequence[int] = ()
    """For each row, a line of a pair list that names it."""
    missing: Collection[int] = frozenset()
    """The rows that did not exist when the set was opened. Any other that goes missing is in an outage."""
    without_person: Sequence[str] = ()
    """The images that were left out because they are nobody's."""
    notes: Sequence[str] = ()
    """Warnings of what was left out or is odd. Each is to follow the path and a colon."""
    patience: Patience = field(default_factory=Patience)

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, at: int) -> str:
        return self.store.name(int(self.rows[at]))

    def names(self) -> Iterator[str]:
        return map(self.name, range(len(self)))

    def describe(self, at: int) -> str:
        row = int(self.rows[at])
        place = self.store.describe(row)
        return f"line {self.lines[row]}, {place}" if self.lines else place

    def person(self, at: int) -> str:
        """Return whom an image shows, or "" for nobody."""
        return plain_name(self.people[label]) if (label := self.labels[at]) >= 0 else ""

    def read(self, at: int) -> bytes:
        """Return an image's file, or raise `CorruptImage`. It waits for storage that is away."""
        return self._from_store(self.store.read, at)

    def pixels(self, at: int) -> np.ndarray:
        return decode_image(self.read(at))

    def stamp(self, at: int) -> bytes:
        return self._from_store(self.store.stamp, at)

    def fingerprint(self, block: range) -> str:
        """Return a digest that changes whenever one of these images does. It reads no file."""
        points = (
            b"" if self.landmarks is None else self.landmarks[self.rows[block.start : block.stop]].tobytes()
        )
        return hashlib.sha256(b"\0".join(map(self.stamp, block)) + points).hexdigest()

    def sources(self) -> list[Path]:
        """Return the set's path and a sample of its files, by whose modes an output is kept private."""
        rows = self.rows[:: max(1, len(self) // SAMPLED_FILES)] if isinstance(self.store, ImageFiles) else ()
        return [self.path, *(Path(self.store.describe(int(row))) for row in rows)]

    def unchecked(self) -> Self:
        """Return the set for a first look, in which a file that is missing is no outage."""
        return replace(self, missing=range(sys.maxsize))

    def take(self, positions: np.ndarray) -> Self:
        """Return the set of these images, in this order."""
        rows = positions + self.rows.start if isinstance(self.rows, range) else self.rows[positions]
        return replace(self, rows=rows, labels=self.labels[positions] if len(self.labels) else self.labels)

    def sample(self, most: int) -> Self:
        """Return at most so many of the images, spread evenly."""
        return self.take(np.arange(0, len(self), len(self) // most + 1))

    def decoded(self) -> Iterator[np.ndarray]:
        """Yield the pixels of each image that is not corrupt."""
        for at in range(len(self)):
            with suppress(CorruptImage):
                yield self.pixels(at)

    def refuse(self, problems: Sequence[str], what: str) -> None:
        """If there are problems, raise an error that counts them and names a few."""
        if problems:
            lines = [
                f"{self.path}: {len(problems):,} of {len(self):,} images {what}",
                *problems[:NAMED_PROBLEMS],
            ]
            lines += [f"and {len(problems) - NAMED_PROBLEMS:,} more"] * (len(problems) > NAMED_PROBLEMS)
            raise InputError("\n  ".join(lines))

    def _from_store(self, get: Callable[[int, bool], bytes], at: int) -> bytes:
        row = int(self.rows[at])
        return self.patience.retry_on_outage(partial(get, row, row not in self.missing))


@dataclass(frozen=True)
class ImageFiles(ImageStore):
    """Files, named by their paths below a folder."""

    root: Path
    names: Sequence[str]

    def name(self, row: int) -> str:
        return self.names[row]

    def describe(self, row: int) -> str:
        """Return the file's whole path."""
        return os.path.join(self.root, self.names[row])  # noqa: PTH118 (a Path for each image is slow)

    def read(self, row: int, was_there: bool) -> bytes:
        return read_image_file(self.describe(row), was_there=was_there)

    def stamp(self, row: int, was_there: bool) -> bytes:
        state = file_stamp(file := self.describe(row), was_there)
        return state if state == MISSING else os.fsencode(os.path.abspath(file)) + state  # noqa: PTH100


class ListedFiles(ImageFiles):
    """The files that a benchmark's list names, which are looked for only when they are needed."""

    def describe(self, row: int) -> str:
        return os.path.join(self.root, locate(self.root, self.names[row]) or self.names[row])  # noqa: PTH118


@dataclass(frozen=True)
class ImagesInMemory(ImageStore):
    names: Sequence[str]
    files: Sequence[bytes]

    def name(self, row: int) -> str:
        return self.names[row]

    def read(self, row: int, was_there: bool) -> bytes:
        return self.files[row]

    def stamp(self, row: int, was_there: bool) -> bytes:
        return hashlib.sha256(self.files[row]).digest()


def locate(root: Path, name: str) -> str | None:
    """Return the path below `root` of the file that a list means by `name`, or None if there is none.

    Copies of a set go round as both JPEG and PNG, whichever its lists name. Files and lists that passed
    through macOS can also differ in how they store accents.
    """
    bare = name.rpartition(".")[0] if is_photo_name(name) else name
    endings = name, f"{bare}.png", f"{bare}.jpg"
    respelled = (unicodedata.normalize(form, each) for each in endings for form in ("NFC", "NFD"))
    spellings = itertools.chain([name], respelled, endings)
    return next((each for each in spellings if file_stamp(os.path.join(root, each)) != MISSING), None)  # noqa: PTH118


def file_stamp(file: Path | str, was_there: bool = False) -> bytes:
    """Return a file's size and times, or `MISSING`. The change time catches copies that keep their date."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError as error:
        raise_if_outage(file, error, was_there=was_there)
        return MISSING
    return b"%d,%d,%d;" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
