"""The kinds of training set on disk: RecordIO, the parts that `align` writes, and one folder per identity."""

import bisect
import copy
import hashlib
import itertools
import logging
import os
import struct
import zlib
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ...runtime.errors import InputError
from ...runtime.outages import Away, Patience, raise_if_outage
from ...runtime.progress import progress
from ..photos.images import MAX_BYTES, SUFFIXES, CorruptImage, read_image_file
from ..photos.people import People, loose_images
from .aligned import is_aligned_set, part_file, read_manifest, whole_parts
from .index import MISSING, Index, cached_index, file_stamp, make_index, make_rows, offsets_of
from .open_file import OpenFile, read_exactly
from .rec_index import index_parts, index_recordio
from .recordio import LENGTH_MASK, NAMES_FILE, PART, parse_record, read_names

log = logging.getLogger(__name__)

READ_THREADS = 32
COPY_BLOCK = 16 << 20
EDGES = struct.Struct("=qq")


class Absent(InputError):
    """Nothing is there. That is a wrong path, unless the set is known to have been there before."""


class Reading(NamedTuple):
    """How to read a folder of images."""

    person_depth: int = 1
    suffixes: tuple[str, ...] = SUFFIXES
    patience: Patience = Patience()
    as_it_is: bool = False
    """Whether to take it even if many of its links lead nowhere, as they do in an outage."""


class _Stored:
    """What the kinds share. Their reads are safe in threads, and raise `Away` in an outage."""

    path: Path
    index: Index
    _copy: OpenFile | None = None

    @property
    def is_staged(self) -> bool:
        return self._copy is not None

    def unstaged(self) -> Self:
        original = copy.copy(self)
        original._copy = None
        return original

    def open_files(self) -> list[OpenFile]:
        return [value for value in vars(self).values() if isinstance(value, OpenFile)]

    def notes(self) -> list[str]:
        """Oddities that belong to no single record."""
        return self.index.notes.tolist()


class RecordFile(_Stored):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.stamp, self.size = self.survey()
        try:
            self._file = OpenFile(path)
        except OSError as error:
            raise_if_outage(path, error)
            kind = Absent if isinstance(error, FileNotFoundError) else InputError
            raise kind(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from error
        self.index = cached_index(path, self.stamp, partial(self._build_index, partial(index_recordio, path)))

    def survey(self) -> tuple[bytes, int]:
        """A stamp that changes whenever the set does, and its size in bytes."""
        return file_stamp(self.path) + file_stamp(self.path.with_suffix(".idx")), _size(self.path)

    def contents(self, patience: Patience) -> Iterator[bytes]:
        """The pieces of the one file that `read_from` takes."""
        for offset in range(0, self.size, COPY_BLOCK):
            yield patience.outlast(partial(self._file.read, COPY_BLOCK, offset))

    def read_from(self, staged: Path) -> bool:
        """Take to reading a copy, if it is whole."""
        self._copy = file if (file := OpenFile(staged)).size == self.size else None
        return self.is_staged

    def read(self, row: int, offset: int, size: int, label: int) -> bytes:
        """The image file of one row of the index."""
        stored_label, image, _ = parse_record(
            self._bytes(size, offset) if size else self._read_damaged(offset)
        )
        if not size:
            raise CorruptImage("no sound record starts here")
        if label < 0:
            raise CorruptImage(f"its label is {stored_label:g}, not a whole number from 0")
        return image or b""

    def _build_index(self, build: Callable[[], Index]) -> Index:
        try:
            index = build()
        except (OSError, InputError) as error:
            self._require_unchanged()
            if isinstance(error, InputError):
                raise
            path = error.filename or self.path
            raise_if_outage(path, error, was_there=True)
            raise InputError(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from error
        self._require_unchanged()
        return index

    def _require_unchanged(self) -> None:
        if self.survey()[0] != self.stamp:
            raise _changed(self.path)

    def _bytes(self, size: int, offset: int) -> bytes:
        if self._copy:
            with suppress(Away):
                return self._copy.read(size, offset)
        return self._original_bytes(size, offset)

    def _original_bytes(self, size: int, offset: int) -> bytes:
        return self._file.read(size, offset)

    def _read_damaged(self, offset: int) -> bytes:
        """Enough for the parser to name the cause."""
        head = self._bytes(PART.size, offset)
        length = int.from_bytes(head[4:], "little") & LENGTH_MASK
        return self._bytes(PART.size + length, offset) if length < MAX_BYTES else head

    def describe(self, row: int) -> str:
        return f"{self.path}, key {self.index.keys[row]} at offset {offsets_of(self.index.rows[row])}"

    def names(self) -> list[str]:
        """Each class's name, or nothing if the set has only labels."""
        path = self.path.with_name(NAMES_FILE)
        return self._names_in(path) if self.path.name == "train.rec" and path.exists() else []

    def _names_in(self, path: Path) -> list[str]:
        names = read_names(path)
        if self.index.identities.max(initial=0) >= len(names):
            raise InputError(f"{path}: has fewer names than {self.path.name} has labels. Pack the set again.")
        return [names[label] for label in self.index.identities]


class AlignedSet(RecordFile):
    """Its parts, end to end, read as one RecordIO file. There can be too many to keep open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        manifest = read_manifest(path)
        try:
            self._parts = whole_parts(path, manifest)
        except InputError as error:
            if MISSING in (file_stamp(part_file(path, part)) for part in range(len(manifest.part_sizes))):
                raise Absent(error) from error
            raise
        self._starts = list(itertools.accumulate(manifest.part_sizes, initial=0))
        self.stamp, self.size = self.survey()
        build = partial(index_parts, self._parts, path.name)
        self.index = cached_index(path, self.stamp, partial(self._build_index, build))

    def survey(self) -> tuple[bytes, int]:
        return b"".join(map(file_stamp, self._parts)), sum(map(_size, self._parts))

    def contents(self, patience: Patience) -> Iterator[bytes]:
        for start, stop in itertools.pairwise(self._starts):
            if stop > start:
                yield patience.outlast(partial(self._original_bytes, stop - start, start))

    def describe(self, row: int) -> str:
        part, offset = self._locate(int(offsets_of(self.index.rows[row])))
        return f"{self._parts[part]} at offset {offset}"

    def names(self) -> list[str]:
        return self._names_in(self.path / NAMES_FILE)

    def _original_bytes(self, size: int, offset: int) -> bytes:
        part, offset = self._locate(offset)
        try:
            with self._parts[part].open("rb", buffering=0) as file:
                return read_exactly(file.fileno(), size, offset, self._starts[part + 1] - self._starts[part])
        except OSError as error:  # it was whole and readable at the start
            raise Away(f"{self._parts[part]}: cannot be read now ({error.strerror})") from error

    def _locate(self, offset: int) -> tuple[int, int]:
        part = bisect.bisect(self._starts, offset) - 1
        return part, offset - self._starts[part]


class _Listing(NamedTuple):
    stamp: bytes
    size: int
    missing: set[bytes]
    """Images that cannot be opened even now, such as dead links. Any other that goes missing is away."""
    notes: list[str]
    nesting_warning: str | None
    lost_volume: str | None
    dead_links: str | None


class PeopleFolder(_Stored):
    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self._depth, self._suffixes = path, reading.person_depth, reading.suffixes
        self._prefix = os.fsencode(path).rstrip(b"/") + b"/"
        self._listing = self._list()
        self.stamp, self.size = self._listing[:2]
        self.nesting_warning = self._listing.nesting_warning
        build = partial(self._build_index, reading)
        self.index = (
            build()
            if self._listing.lost_volume and reading.as_it_is
            else cached_index(path, self.stamp, build)
        )
        if self._listing.dead_links:
            log.warning("%s: %s", path, self._listing.dead_links)

    def survey(self) -> tuple[bytes, int]:
        try:
            return self._list()[:2]
        except InputError:
            return MISSING, 0

    def notes(self) -> list[str]:
        return [
            *filter(None, [self.nesting_warning, self._listing.lost_volume]),
            *self._listing.notes,
            *super().notes(),
        ]

    def contents(self, patience: Patience) -> Iterator[bytes]:
        """All images end to end, then where each starts: one file is quick to write and to remove."""
        edges = array("q", [0])
        for file in self._read_all(self.index.keys, self.index.rows, patience):
            edges.append(edges[-1] + len(file))
            yield file
        yield edges.tobytes()

    def read_from(self, staged: Path) -> bool:
        file = OpenFile(staged)
        self._table_start = file.size - 8 * (len(self.index.rows) + 1)
        last_edge = array("q", [self._table_start]).tobytes()
        self._copy = file if self._table_start >= 0 and file.read(8, file.size - 8) == last_edge else None
        return self.is_staged

    def read(self, row: int, offset: int, size: int, label: int) -> bytes:
        if self._copy:
            with suppress(Away):
                start, stop = EDGES.unpack(self._copy.read(EDGES.size, self._table_start + 8 * row))
                if 0 <= start < stop <= min(self._table_start, start + MAX_BYTES):
                    return self._copy.read(stop - start, start)
        return self._read_original(self.index.keys[offset : offset + size].tobytes())

    def describe(self, row: int) -> str:
        offset, size = offsets_of(self.index.rows[row]), self.index.rows[row]["size"]
        return os.fsdecode(self._prefix + self.index.keys[offset : offset + size].tobytes())

    def names(self) -> list[str]:
        return [os.fsdecode(name) for name in self.index.identities.tolist()]

    def _read_original(self, key: bytes) -> bytes:
        return read_image_file(self._prefix + key, was_there=key not in self._listing.missing)

    def _list(self, take: Callable[[str, list[bytes]], None] = lambda name, keys: None) -> _Listing:
        """`take` is given each identity's name and relative paths."""
        stamp = hashlib.sha256(repr(loose_images(self.path, self._suffixes)).encode())
        stamp.update(b"" if self._depth == 1 else b"depth %d" % self._depth)
        people, size, missing = People(self.path, self._depth, self._suffixes), 0, set()
        # Every rank lists, and only the first one logs.
        with progress(f"Listing {self.path}", None, show=log.isEnabledFor(logging.INFO)) as advance:
            for name, files in people:
                keys = [os.fsencode(file.path).removeprefix(self._prefix) for file in files]
                for key, file in zip(keys, files, strict=True):
                    stamp.update(key + b"\0" + (state := file_stamp(file)))
                    size += _size(file)
                    if state == MISSING:
                        missing.add(key)
                take(name, keys)
                advance(len(files))
        return _Listing(
            stamp.digest(),
            size,
            missing,
            people.notes(),
            people.nesting.warning(),
            people.lost_volume(),
            people.dead_links(),
        )

    def _build_index(self, reading: Reading) -> Index:
        if self._listing.lost_volume and not reading.as_it_is:
            raise Away(f"{self.path}: {self._listing.lost_volume}")
        paths, sizes, labels, names = bytearray(), array("I"), array("i"), list[bytes]()

        def take(name: str, keys: list[bytes]) -> None:
            paths.extend(b"".join(keys))
            sizes.extend(map(len, keys))
            labels.extend([len(names)] * len(keys))
            names.append(os.fsencode(name))

        try:
            loose, stamp = loose_images(self.path, self._suffixes), self._list(take).stamp
        except InputError as error:
            raise _changed(self.path) from error
        if stamp != self.stamp:
            raise _changed(self.path)
        rows = make_rows(np.cumsum(sizes, dtype=np.int64) - sizes, np.asarray(sizes), np.asarray(labels))

        keys, checksums = np.frombuffer(paths, np.uint8), array("I")
        with progress(f"Indexing {self.path}", len(rows)) as advance:
            for file in self._read_all(keys, rows, reading.patience):
                checksums.append(zlib.crc32(file))
                advance(1)
        notes = [f"{name} is in no person's folder, and is not used" for name in loose]
        return make_index(rows, keys, np.array(names, bytes), np.asarray(checksums), notes)

    def _read_all(self, keys: np.ndarray, rows: np.ndarray, patience: Patience) -> Iterator[bytes]:
        """Each row's file in turn, or no bytes if it cannot be read. Threads hide the storage's latency."""

        def read(offset: int, size: int) -> bytes:
            try:
                return self._read_original(keys[offset : offset + size].tobytes())
            except CorruptImage:
                return b""

        def read_chunk(chunk: np.ndarray) -> list[bytes]:
            return list(pool.map(read, offsets_of(chunk).tolist(), chunk["size"].tolist()))

        with ThreadPoolExecutor(READ_THREADS) as pool:
            for start in range(0, len(rows), 8 * READ_THREADS):
                yield from patience.outlast(partial(read_chunk, rows[start : start + 8 * READ_THREADS]))


Source = RecordFile | PeopleFolder


def open_source(path: Path, reading: Reading) -> Source:
    path = path.absolute()
    kinds = "Give a folder with train.rec, a .rec file, or a folder with one folder of images per identity."
    source: Source
    if file_stamp(path / "train.rec") != MISSING or os.path.lexists(path / "train.rec"):
        source = RecordFile(path / "train.rec")
    elif is_aligned_set(path):
        source = AlignedSet(path)
    elif os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises under a folder that may not be entered)
        source = PeopleFolder(path, reading)
    elif file_stamp(path) == MISSING:
        raise Absent(f"{path}: does not exist, or you may not read it. {kinds}")
    elif path.suffix.lower() == ".rec":
        source = RecordFile(path)
    else:
        raise InputError(f"{path}: is not a data set. {kinds}")
    if not len(source.index.rows):
        hint = f" ({notes[0]})" if (notes := source.notes()) else ""
        raise Absent(f"{source.path}: holds no image of any person{hint}. {kinds}")
    return source


def _changed(path: Path) -> Away:
    return Away(f"{path}: changed, or was away, while it was being indexed")


def _size(file: Path | os.DirEntry[str]) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0
