"""A training set of image files, with one folder per identity."""

import hashlib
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
from typing import NamedTuple

import numpy as np

from ...runtime.errors import InputError
from ...runtime.outages import Patience, StorageUnavailable
from ...runtime.progress import progress
from ..photos.images import MAX_BYTES, CorruptImage, read_image_file
from ..photos.people import People, loose_images
from .index import MISSING, Index, cached_index, file_stamp, make_index, make_rows, offsets_of
from .interface import READ_THREADS, Reading, Source, changed_while_indexing, file_size
from .open_file import OpenFile

log = logging.getLogger(__name__)

EDGES = struct.Struct("=qq")


class _Listing(NamedTuple):
    stamp: bytes
    size: int
    missing: set[bytes]
    """Images that cannot be opened even now, such as dead links. Any other that goes missing is away."""
    notes: list[str]
    nesting_warning: str | None
    lost_volume: str | None
    dead_links: str | None


class PeopleFolder(Source):
    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self._depth, self._suffixes = path, reading.person_depth, reading.suffixes
        if reading.unlabelled and loose_images(path, self._suffixes):
            self._depth = 0
        self._prefix = os.fsencode(path).rstrip(b"/") + b"/"
        self._listing = self._list()
        self.stamp, self.size = self._listing[:2]
        self.nesting_warning = self._listing.nesting_warning
        build = partial(self._build_index, reading)
        self.index = (
            build()
            if self._listing.lost_volume and reading.allow_dead_links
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
            with suppress(StorageUnavailable):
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
                    size += file_size(file)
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
        if self._listing.lost_volume and not reading.allow_dead_links:
            raise StorageUnavailable(f"{self.path}: {self._listing.lost_volume}")
        paths, sizes, labels, names = bytearray(), array("I"), array("i"), list[bytes]()

        def take(name: str, keys: list[bytes]) -> None:
            paths.extend(b"".join(keys))
            sizes.extend(map(len, keys))
            labels.extend([len(names)] * len(keys))
            names.append(os.fsencode(name))

        try:
            loose, stamp = loose_images(self.path, self._suffixes), self._list(take).stamp
        except InputError as error:
            raise changed_while_indexing(self.path) from error
        if stamp != self.stamp:
            raise changed_while_indexing(self.path)
        rows = make_rows(np.cumsum(sizes, dtype=np.int64) - sizes, np.asarray(sizes), np.asarray(labels))

        keys, checksums = np.frombuffer(paths, np.uint8), array("I")
        with progress(f"Indexing {self.path}", len(rows)) as advance:
            for file in self._read_all(keys, rows, reading.patience):
                checksums.append(zlib.crc32(file))
                advance(1)
        notes = [f"{name} is in no identity's folder, and is not used" for name in loose if self._depth]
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
                yield from patience.retry_on_outage(
                    partial(read_chunk, rows[start : start + 8 * READ_THREADS])
                )
