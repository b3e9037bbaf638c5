"""The kinds of training set on disk: RecordIO, the parts that `align` writes, and a folder a person."""

import bisect
import hashlib
import itertools
import logging
import os
import weakref
import zlib
from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..runtime.errors import InputError
from ..runtime.progress import progress
from .aligned import is_aligned_set, read_manifest, whole_parts
from .images import (
    MAX_BYTES,
    BrokenImage,
    is_folder,
    is_image_name,
    read_image_file,
    visible_entries,
    walk_images,
)
from .index import Index, cached_index, file_stamp, make_index, make_rows, offsets_of
from .rec_index import index_parts, index_recordio
from .recordio import LENGTH_MASK, NAMES_FILE, PART, parse_record, read_names

log = logging.getLogger(__name__)

READ_THREADS = 32
COPY_BLOCK = 16 << 20


class RecordFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.stamp, self.size = self.survey()
        try:
            self._descriptor = _open_for(self, path)
            self.index = cached_index(path, self.stamp, lambda: index_recordio(path))
        except OSError as error:
            raise InputError(
                f"{error.filename or path}: cannot be read ({error.strerror}). Check its permissions."
            ) from error

    def survey(self) -> tuple[bytes, int]:
        """A stamp that changes whenever the set does, and its size in bytes."""
        return file_stamp(self.path) + file_stamp(self.path.with_suffix(".idx")), _size(self.path)

    def contents(self) -> Iterator[bytes]:
        """The pieces of the one file that `read_from` takes."""
        for offset in range(0, self.size, COPY_BLOCK):
            yield os.pread(self._descriptor, COPY_BLOCK, offset)

    def read_from(self, copy: Path) -> None:
        self._descriptor = _open_for(self, copy)

    def read(self, row: int, offset: int, size: int, label: int) -> bytes:
        """The image file of one row of the index. It is safe in threads and after a fork."""
        try:
            data = self._bytes(size, offset) if size else self._read_damaged(offset)
        except OSError as error:
            raise BrokenImage(f"the file cannot be read ({error.strerror})") from error
        stored_label, image, _ = parse_record(data)
        if not size:
            raise BrokenImage("no sound record starts here")
        if label < 0:
            raise BrokenImage(f"its label is {stored_label:g}, not a whole number from 0")
        return image or b""

    def _bytes(self, size: int, offset: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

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
        self.path, self._descriptor = path, -1
        manifest = read_manifest(path)
        self._parts = whole_parts(path, manifest)
        self._starts = list(itertools.accumulate(manifest.part_sizes, initial=0))
        self.stamp, self.size = self.survey()
        self.index = cached_index(path, self.stamp, lambda: index_parts(self._parts, path.name))

    def survey(self) -> tuple[bytes, int]:
        return b"".join(map(file_stamp, self._parts)), self._starts[-1]

    def contents(self) -> Iterator[bytes]:
        return (part.read_bytes() for part in self._parts)

    def describe(self, row: int) -> str:
        part, offset = self._locate(int(offsets_of(self.index.rows[row])))
        return f"{part} at offset {offset}"

    def names(self) -> list[str]:
        return self._names_in(self.path / NAMES_FILE)

    def _bytes(self, size: int, offset: int) -> bytes:
        if self._descriptor >= 0:  # a staged copy
            return super()._bytes(size, offset)
        part, offset = self._locate(offset)
        with part.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)

    def _locate(self, offset: int) -> tuple[Path, int]:
        part = bisect.bisect(self._starts, offset) - 1
        return self._parts[part], offset - self._starts[part]


class PeopleFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._prefix = os.fsencode(path).rstrip(b"/") + b"/"
        self._copy: tuple[int, np.ndarray] | None = None
        self.stamp, self.size = self.survey()
        self.index = cached_index(path, self.stamp, self._build_index)

    def survey(self) -> tuple[bytes, int]:
        stamp, size = hashlib.sha256(repr(loose_images(self.path)).encode()), 0
        # Every rank lists, and only the first one logs.
        with progress(f"Listing {self.path}", None, show=log.isEnabledFor(logging.INFO)) as advance:
            for _, files in people_in(self.path):
                for file in files:
                    stamp.update(self._relative(file) + b"\0" + file_stamp(file))
                    size += _size(file)
                advance(len(files))
        return stamp.digest(), size

    def contents(self) -> Iterator[bytes]:
        """All images end to end, then where each starts: one file is quick to write and to remove."""
        edges = array("q", [0])
        for file in _read_all(self._prefix, self.index.keys, self.index.rows):
            edges.append(edges[-1] + len(file))
            yield file
        yield edges.tobytes()

    def read_from(self, copy: Path) -> None:
        table_start = copy.stat().st_size - 8 * (len(self.index.rows) + 1)
        self._copy = _open_for(self, copy), np.asarray(np.memmap(copy, np.int64, "r", table_start))

    def read(self, row: int, offset: int, size: int, label: int) -> bytes:
        if self._copy:
            descriptor, edges = self._copy
            start, stop = edges[row : row + 2].tolist()
            with suppress(OSError):
                if file := os.pread(descriptor, stop - start, start):
                    return file
        return read_image_file(self._prefix + self.index.keys[offset : offset + size].tobytes())

    def describe(self, row: int) -> str:
        offset, size = offsets_of(self.index.rows[row]), self.index.rows[row]["size"]
        return os.fsdecode(self._prefix + self.index.keys[offset : offset + size].tobytes())

    def names(self) -> list[str]:
        return [os.fsdecode(name) for name in self.index.identities.tolist()]

    def _relative(self, file: os.DirEntry[str]) -> bytes:
        return os.fsencode(file.path).removeprefix(self._prefix)

    def _build_index(self) -> Index:
        paths, sizes, labels, names = bytearray(), array("I"), array("i"), list[bytes]()
        for name, files in people_in(self.path):
            for path in map(self._relative, files):
                paths += path
                sizes.append(len(path))
                labels.append(len(names))
            names.append(os.fsencode(name))
        rows = make_rows(np.cumsum(sizes, dtype=np.int64) - sizes, np.asarray(sizes), np.asarray(labels))

        keys, checksums = np.frombuffer(paths, np.uint8), array("I")
        with progress(f"Indexing {self.path}", len(rows)) as advance:
            for file in _read_all(self._prefix, keys, rows):
                checksums.append(zlib.crc32(file))
                advance(1)
        notes = [f"{name} is in no person's folder, and is not used" for name in loose_images(self.path)]
        return make_index(rows, keys, np.array(names, bytes), np.asarray(checksums), notes)


Source = RecordFile | PeopleFolder


def open_source(path: Path) -> Source:
    path = path.absolute()
    kinds = "Give a folder with train.rec, a .rec file, or a folder with a subfolder of images a person."
    source: Source
    if os.path.lexists(path / "train.rec"):
        source = RecordFile(path / "train.rec")
    elif is_aligned_set(path):
        source = AlignedSet(path)
    elif os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises under a folder that may not be entered)
        source = PeopleFolder(path)
    elif not os.path.lexists(path):
        raise InputError(f"{path}: does not exist, or you may not read it. {kinds}")
    elif path.suffix.lower() == ".rec":
        source = RecordFile(path)
    else:
        raise InputError(f"{path}: is not a data set. {kinds}")
    if not len(source.index.rows):
        raise InputError(f"{source.path}: holds no image of any person. {kinds}")
    return source


def people_in(folder: Path) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """Each subfolder that holds images at any depth, with those images, in the order of the names."""
    above = (os.path.realpath(folder),)
    for person in visible_entries(folder):
        if is_folder(person) and (files := list(walk_images(person.path, above))):
            yield person.name, files


def loose_images(folder: Path) -> list[str]:
    return [
        entry.name for entry in visible_entries(folder) if is_image_name(entry.name) and not is_folder(entry)
    ]


def _read_all(prefix: bytes, keys: np.ndarray, rows: np.ndarray) -> Iterator[bytes]:
    """Each row's file in turn, or no bytes if it cannot be read. Threads hide the storage's latency."""

    def read(offset: int, size: int) -> bytes:
        try:
            return read_image_file(prefix + keys[offset : offset + size].tobytes())
        except BrokenImage:
            return b""

    with ThreadPoolExecutor(READ_THREADS) as pool:
        for start in range(0, len(rows), 8 * READ_THREADS):
            chunk = rows[start : start + 8 * READ_THREADS]
            yield from pool.map(read, offsets_of(chunk).tolist(), chunk["size"].tolist())


def _open_for(owner: Source, path: Path) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    weakref.finalize(owner, os.close, descriptor)
    return descriptor


def _size(file: Path | os.DirEntry[str]) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0
