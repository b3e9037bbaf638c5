"""The two kinds of training set on disk: a RecordIO file, and a folder a person."""

import hashlib
import os
import weakref
import zlib
from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ..runtime.errors import InputError
from ..runtime.progress import progress
from .images import MAX_BYTES, BrokenImage, is_image_name, read_image_file, visible_entries, walk_images
from .index import ROW, Index, cached_index, file_stamp, make_index
from .rec_index import index_recordio
from .recordio import LENGTH_MASK, NAMES_FILE, PART, parse_record, read_names

READ_THREADS = 32


class RecordFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        stamp = file_stamp(path) + file_stamp(path.with_suffix(".idx"))
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self.index = cached_index(path, stamp, lambda: index_recordio(path))
        except OSError as error:
            raise InputError(
                f"{error.filename or path}: cannot be read ({error.strerror}). Check its permissions."
            ) from error

    def read(self, offset: int, size: int, label: int) -> bytes:
        """The image file of one row of the index. It is safe in threads and after a fork."""
        try:
            data = os.pread(self._descriptor, size, offset) if size else self._read_damaged(offset)
        except OSError as error:
            raise BrokenImage(f"the file cannot be read ({error.strerror})") from error
        stored_label, image, _ = parse_record(data)
        if not size:
            raise BrokenImage("no sound record starts here")
        if label < 0:
            raise BrokenImage(f"its label is {stored_label:g}, not a whole number from 0")
        return image or b""

    def _read_damaged(self, offset: int) -> bytes:
        """Enough for the parser to name the cause."""
        head = os.pread(self._descriptor, PART.size, offset)
        length = int.from_bytes(head[4:], "little") & LENGTH_MASK
        return os.pread(self._descriptor, PART.size + length, offset) if length < MAX_BYTES else head

    def describe(self, row: int) -> str:
        return f"{self.path}, key {self.index.keys[row]} at offset {self.index.rows[row]['offset']}"

    def names(self) -> list[str]:
        """Each class's name, or nothing if the set has only labels."""
        path = self.path.with_name(NAMES_FILE)
        if self.path.name != "train.rec" or not path.exists():
            return []
        names = read_names(path)
        if self.index.identities.max(initial=0) >= len(names):
            raise InputError(f"{path}: has fewer names than {self.path.name} has labels. Pack the set again.")
        return [names[label] for label in self.index.identities]


class PeopleFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._prefix = os.fsencode(path).rstrip(b"/") + b"/"
        stamp, count = hashlib.sha256(repr(loose_images(path)).encode()), 0
        for _, files in people_in(path):
            for file in files:
                stamp.update(self._relative(file) + b"\0" + file_stamp(file))
            count += len(files)
        self.index = cached_index(path, stamp.digest(), lambda: self._build_index(count))

    def read(self, offset: int, size: int, label: int) -> bytes:
        return read_image_file(self._prefix + self.index.keys[offset : offset + size].tobytes())

    def describe(self, row: int) -> str:
        offset, size, _ = self.index.rows[row].item()
        return os.fsdecode(self._prefix + self.index.keys[offset : offset + size].tobytes())

    def names(self) -> list[str]:
        return [os.fsdecode(name) for name in self.index.identities.tolist()]

    def _relative(self, file: os.DirEntry[str]) -> bytes:
        return os.fsencode(file.path).removeprefix(self._prefix)

    def _build_index(self, count: int) -> Index:
        paths, sizes, labels, names = bytearray(), array("I"), array("i"), list[bytes]()
        for name, files in people_in(self.path):
            for path in map(self._relative, files):
                paths += path
                sizes.append(len(path))
                labels.append(len(names))
            names.append(os.fsencode(name))
        rows = np.empty(len(sizes), ROW)
        rows["size"], rows["label"] = sizes, labels
        rows["offset"] = np.cumsum(rows["size"], dtype=np.int64) - rows["size"]

        def checksum(offset: int, size: int, _: int) -> int:
            try:
                return zlib.crc32(read_image_file(self._prefix + paths[offset : offset + size]))
            except BrokenImage:
                return 0

        checksums = array("I")
        chunks = (rows[start : start + 256] for start in range(0, len(rows), 256))
        with ThreadPoolExecutor(READ_THREADS) as pool, progress(f"Indexing {self.path}", count) as advance:
            for done in pool.map(lambda chunk: [checksum(*row) for row in chunk.tolist()], chunks):
                checksums.extend(done)
                advance(len(done))
        notes = [f"{name} is in no person's folder, and is not used" for name in loose_images(self.path)]
        keys = np.frombuffer(paths, np.uint8)
        return make_index(rows, keys, np.array(names, bytes), np.asarray(checksums), notes)


Source = RecordFile | PeopleFolder


def open_source(path: Path) -> Source:
    path = path.absolute()
    kinds = "Give a folder with train.rec, a .rec file, or a folder with a subfolder of images a person."
    source: Source
    if os.path.lexists(path / "train.rec"):
        source = RecordFile(path / "train.rec")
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
        if person.is_dir() and (files := list(walk_images(person.path, above))):
            yield person.name, files


def loose_images(folder: Path) -> list[str]:
    return [entry.name for entry in visible_entries(folder) if is_image_name(entry.name) and entry.is_file()]
