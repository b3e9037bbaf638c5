"""Random access to the images of the set to clean, and to those of benchmarks."""

import hashlib
import os
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from ...data.dataset import open_dataset
from ...data.formats.bin_file import read_bin
from ...data.formats.folder import PeopleFolder
from ...data.formats.sources import holds_records
from ...data.named_images import named_images, source_photos
from ...data.photos.images import CorruptImage
from ...runtime.errors import InputError
from ...runtime.outages import Patience

Reader = Callable[[], bytes]
"""Gives an encoded image or raises `CorruptImage`. It is safe in threads."""


class ImageSet:
    """A data set in the order of its labels. An image's index in that order is its *position*."""

    def __init__(self, path: Path, person_depth: int = 1) -> None:
        self.path, self._dataset, self._patience = path, open_dataset([path], (), person_depth), Patience()
        (self._source,) = self._dataset.sources
        self.fingerprint, self.num_classes = self._dataset.fingerprint, self._dataset.num_classes
        # Records without a valid label come last, as one more identity that has no name.
        stored = self._source.index.rows["label"]
        labels = np.where(stored < 0, np.int32(self._dataset.num_classes), stored)
        self._rows = labels.argsort(kind="stable").astype(np.min_scalar_type(len(labels)))
        self.labels = labels[self._rows]

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def identities(self) -> list[str]:
        """The name of each label."""
        names = self._source.names() or list(map(str, self._source.index.identities.tolist()))
        return names + [""] * int(self.labels[-1] == len(names))

    def identity(self, position: int) -> str:
        return self.identities[self.labels[position]]

    def read(self, position: int) -> bytes:
        return self.readers(range(position, position + 1))[0]()

    def readers(self, positions: np.ndarray | range) -> list[Reader]:
        records = self._dataset.records(self._rows[np.asarray(positions, np.int64)].astype(np.int64))
        return [partial(self._patience.retry_on_outage, record.read) for record in records]

    def name(self, position: int) -> str:
        """A file's path in the folder, an aligned crop's source photo, or a record's key."""
        row = int(self._rows[position])
        if isinstance(self._source, PeopleFolder):
            return self._source.describe(row).removeprefix(f"{self._source.path}/")
        if self._photos:
            text, edges = self._photos
            return os.fsdecode(bytes(text[edges[row] : edges[row + 1]]))
        return str(self._source.key(row))

    @cached_property
    def _photos(self) -> tuple[bytearray, "array[int]"] | None:
        text, edges = bytearray(), array("q", [0])
        for path in source_photos(self._dataset) or ():
            text += os.fsencode(path)
            edges.append(len(text))
        return (text, edges) if len(edges) == len(self) + 1 else None


@dataclass(frozen=True)
class Benchmark:
    """Only its faces count, so it needs no labels."""

    path: Path
    size: int
    fingerprint: str
    name: Callable[[int], str]
    readers: Callable[[range], list[Reader]]


def open_benchmark(path: Path) -> Benchmark:
    if holds_records(path):
        records = ImageSet(path)
        return Benchmark(path, len(records), records.fingerprint, records.name, records.readers)
    if os.path.isdir(path):  # noqa: PTH112 (Path's can raise)
        files = list(named_images(path, crops=True))
        return _listed(path, [file.name for file in files], [file.read for file in files])
    if path.suffix.lower() != ".bin" or not os.access(path, os.R_OK):
        raise InputError(
            f"--against {path}: is no benchmark that can be read. "
            "Give a folder of aligned crops, a data set or a verification .bin."
        )
    first_mentions: dict[bytes, str] = {}
    for number, image in enumerate(read_bin(path)[0]):
        first_mentions.setdefault(image, f"pair {number // 2 + 1}, image {number % 2 + 1}")
    if not first_mentions:
        raise InputError(f"--against {path}: holds no image. Give another benchmark.")
    return _listed(path, list(first_mentions.values()), [partial(bytes, each) for each in first_mentions])


class Benchmarks:
    """The images of all benchmarks, one after another."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.each = list(map(open_benchmark, paths))

    def name(self, index: int) -> str:
        benchmark, own = self._locate(index)
        return f"{benchmark.path.name}: {benchmark.name(own)}"

    def read(self, index: int) -> bytes:
        benchmark, own = self._locate(index)
        return benchmark.readers(range(own, own + 1))[0]()

    def _locate(self, index: int) -> tuple[Benchmark, int]:
        for benchmark in self.each:
            if index < benchmark.size:
                return benchmark, index
            index -= benchmark.size
        raise IndexError(index)


def _listed(path: Path, names: list[str], readers: list[Reader]) -> Benchmark:
    digest = hashlib.sha256(b"".join(map(_digest, readers))).hexdigest()
    return Benchmark(path, len(names), digest, names.__getitem__, lambda at: readers[at.start : at.stop])


def _digest(read: Reader) -> bytes:
    try:
        return hashlib.sha256(read()).digest()
    except CorruptImage:
        return b"corrupt"
