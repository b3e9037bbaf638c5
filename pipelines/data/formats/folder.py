"""A training set of image files: one folder per identity, or the files that a list names."""

import hashlib
import logging
import os
import struct
import zlib
from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ...runtime.errors import InputError
from ...runtime.outages import Patience, StorageUnavailable
from ...runtime.progress import tracked
from ..photos.image_set import MISSING, ImageSet, file_stamp
from ..photos.images import MAX_BYTES, CorruptImage, read_image_file
from ..photos.listing import list_files
from ..photos.reading import Reading
from ..photos.strings import Strings
from .index import Index, cached_index, make_index, make_rows, offsets_of
from .interface import READ_THREADS, Source
from .open_file import OpenFile

log = logging.getLogger(__name__)

EDGES = struct.Struct("=qq")


class FileSet(Source):
    """A training set of image files. Its index holds their paths, and a checksum of their contents."""

    def __init__(self, path: Path, reading: Reading) -> None:
        images = list_files(path, reading)
        self.path, self._reading, self._notes = path, replace(reading, patience=Patience()), images.notes
        self._root = os.fsencode(path if path.is_dir() else reading.images or path.parent)
        self._missing = {os.fsencode(images.store.name(row)) for row in images.missing}
        self.sampled_files = images.sources()
        self.stamp, self.size = _stamp_and_size(images)
        self.index = cached_index(path, self.stamp, partial(self._build_index, images))

    def survey(self) -> tuple[bytes, int]:
        try:
            return _stamp_and_size(list_files(self.path, self._reading))
        except InputError:
            return MISSING, 0

    def notes(self) -> list[str]:
        return list(self._notes)

    def contents(self, patience: Patience) -> Iterator[bytes]:
        """Yield all images end to end, then where each starts: one file is quick to write and to remove."""
        edges = array("q", [0])
        for file in self._read_all(self.index.keys, self.index.rows, patience):
            edges.append(edges[-1] + len(file))
            yield file
        yield edges.tobytes()

    def read_from(self, staged: Path) -> bool:
        file = OpenFile(staged)
        self._table_start = file.size - 8 * (len(self.index.rows) + 1)
        last_edge = array("q", [self._table_start]).tobytes()
        with suppress(StorageUnavailable):
            self._copy = file if self._table_start >= 0 and file.read(8, file.size - 8) == last_edge else None
            return self.is_staged
        return False

    def read(self, row: int, offset: int, size: int, label: int) -> bytes:
        if self._copy:
            with suppress(StorageUnavailable):
                start, stop = EDGES.unpack(self._copy.read(EDGES.size, self._table_start + 8 * row))
                if 0 <= start < stop <= min(self._table_start, start + MAX_BYTES):
                    return self._copy.read(stop - start, start)
        return self._read_original(self.index.keys[offset : offset + size].tobytes())

    def describe(self, row: int) -> str:
        offset, size = offsets_of(self.index.rows[row]), self.index.rows[row]["size"]
        return os.fsdecode(os.path.join(self._root, self.index.keys[offset : offset + size].tobytes()))  # noqa: PTH118

    def names(self) -> list[str]:
        return [os.fsdecode(name) for name in self.index.identities.tolist()]

    def _read_original(self, key: bytes) -> bytes:
        return read_image_file(os.path.join(self._root, key), was_there=key not in self._missing)  # noqa: PTH118

    def _build_index(self, images: ImageSet) -> Index:
        paths = Strings(images.names())
        edges, keys = np.asarray(paths.edges), np.frombuffer(paths.data, np.uint8)
        rows = make_rows(edges[:-1], np.diff(edges), images.labels)
        files = tracked(self._read_all(keys, rows, images.patience), f"Indexing {self.path}", len(rows))
        checksums = np.fromiter(map(zlib.crc32, files), np.uint32)
        people = np.array(list(map(os.fsencode, images.people)), bytes)
        return make_index(rows, keys, people, checksums, [])

    def _read_all(self, keys: np.ndarray, rows: np.ndarray, patience: Patience) -> Iterator[bytes]:
        """Yield each row's file, or no bytes if it cannot be read. Threads hide the storage's latency."""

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


def _stamp_and_size(images: ImageSet) -> tuple[bytes, int]:
    """Return a stamp of the files' names, people and dates, and their size together."""
    stamp, size = hashlib.sha256(images.labels.tobytes() + repr(images.people).encode(errors="replace")), 0
    title, is_first_rank = f"Checking the dates in {images.path}", log.isEnabledFor(logging.INFO)
    for at in tracked(range(len(images)), title, len(images), show=is_first_rank):
        state = file_stamp(images.describe(at))
        stamp.update(os.fsencode(images.name(at)) + b"\0" + state)
        size += 0 if state == MISSING else int(state.partition(b",")[0])
    return stamp.digest(), size
