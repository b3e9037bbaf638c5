"""`Source`, the interface of every format of training set, and the base of those that pack records."""

import bisect
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from ...runtime.errors import InputError
from ...runtime.outages import Patience, StorageUnavailable, raise_if_outage
from ...runtime.stored import file_size
from ..photos.image_set import file_stamp
from .index import Index, cached_index
from .open_file import JoinedFiles, OpenFile

READ_THREADS = 32
COPY_BLOCK = 16 << 20


class Absent(InputError):
    """The error for a path without a set. It is a mistake, unless the set is known to have been there."""


def unreadable(file: Path, error: OSError, was_there: bool = False) -> InputError:
    """Return the error for a set's file that cannot be read. An outage is raised at once."""
    raise_if_outage(file, error, was_there=was_there)
    kind = Absent if isinstance(error, FileNotFoundError) else InputError
    return kind(f"{file}: cannot be read ({error.strerror}). Check that it is there, and its permissions.")


class Source(ABC):
    """One training set, with random access and thread-safe reads. An outage is `StorageUnavailable`."""

    path: Path
    index: Index
    stamp: bytes
    size: int
    sampled_files: Sequence[Path] = ()
    """Some of its files besides `path`, by whose modes an output is kept private."""
    has_stored_labels = False
    """Whether its labels stand for their names as svface stored them, however alike those print."""
    _copy: OpenFile | None = None

    @abstractmethod
    def read(self, row: int, offset: int, size: int, label: int) -> bytes:
        """Return the encoded image of one row of the index, or raise `CorruptImage`."""

    @abstractmethod
    def describe(self, row: int) -> str:
        """Return where the user finds a row, for messages."""

    @abstractmethod
    def names(self) -> list[str]:
        """Return the name of each class, or nothing if the set has only numeric labels."""

    def has_names(self) -> bool:
        """Return whether any of `names` is more than a number, without making a string of each."""
        identities = self.index.identities
        return identities.dtype.kind == "S" and not np.strings.isdigit(identities).all()

    @abstractmethod
    def survey(self) -> tuple[bytes, int]:
        """Return a stamp that changes whenever the set does, and the set's size in bytes."""

    @abstractmethod
    def contents(self, patience: Patience) -> Iterator[bytes]:
        """Yield the pieces of a staged copy, which is one file."""

    @abstractmethod
    def read_from(self, staged: Path) -> bool:
        """Switch to reading a staged copy if it is complete, and return whether it is."""

    def notes(self) -> list[str]:
        """Return the problems that belong to no single record."""
        return self.index.notes.tolist()

    def key(self, row: int) -> int:
        """Return the number by which users know a packed record."""
        return int(self.index.keys[row])

    def row_of(self, key: int) -> int:
        return bisect.bisect_left(range(len(self.index.rows)), key, key=self.key)

    @property
    def is_staged(self) -> bool:
        return self._copy is not None

    def unstaged(self) -> Self:
        original = copy.copy(self)
        original._copy = None
        return original

    def open_files(self) -> list[OpenFile]:
        return [value for value in vars(self).values() if isinstance(value, OpenFile)]


class PackedSource(Source):
    """A set whose records are ranges of bytes in one file, or in several files taken end to end."""

    _file: OpenFile | JoinedFiles

    def __init__(self, path: Path, files: list[Path]) -> None:
        self.path, self._files = path, files
        self.stamp, self.size = self.survey()

    def survey(self) -> tuple[bytes, int]:
        return b"".join(map(file_stamp, self._files)), sum(map(file_size, self._files))

    def contents(self, patience: Patience) -> Iterator[bytes]:
        offset = 0
        while offset < self.size:
            yield (piece := patience.retry_on_outage(partial(self._file.read, COPY_BLOCK, offset)))
            offset += len(piece)

    def read_from(self, staged: Path) -> bool:
        self._copy = file if (file := OpenFile(staged)).size == self.size else None
        return self.is_staged

    def _bytes(self, size: int, offset: int) -> bytes:
        if self._copy:
            with suppress(StorageUnavailable):
                return self._copy.read(size, offset)
        return self._file.read(size, offset)

    def _load_index(self, build: Callable[[], Index]) -> None:
        """Take the index from the cache, or build it. Nothing counts if the set changes meanwhile."""
        self.index = cached_index(self.path, self.stamp, partial(self._build_index, build))

    def _build_index(self, build: Callable[[], Index]) -> Index:
        try:
            index = build()
        except (OSError, InputError) as error:
            self._require_unchanged()
            if isinstance(error, InputError):
                raise
            raise unreadable(error.filename or self.path, error, was_there=True) from error
        self._require_unchanged()
        return index

    def _require_unchanged(self) -> None:
        if self.survey()[0] != self.stamp:
            raise StorageUnavailable(f"{self.path}: changed, or was away, while it was being indexed")
