"""A training set of plain WebDataset tars, read in place."""

import zlib
from array import array
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from ...runtime.outages import Patience, StorageUnavailable
from ..photos.image_set import file_stamp
from .index import Index, cached_index, make_index, make_rows, offsets_of
from .interface import PackedSource, file_size
from .open_file import JoinedFiles
from .samples import Fault
from .shards import Shards
from .stream import Stream
from .tar_members import BLOCK, name_in


class TarSet(PackedSource):
    """Plain tars as a training set. A sample's key is its row, so the index's keys hold each `Fault`."""

    _file: JoinedFiles

    def __init__(self, shards: Shards, patience: Patience) -> None:
        self.path, self._shards = shards.path, shards
        self.stamp, self.size = self.survey()
        sizes = list(map(file_size, shards.files))
        self._file = JoinedFiles(shards.files, sizes)
        build = partial(self._index, list(accumulate(sizes, initial=0)), patience)
        self.index = cached_index(self.path, self.stamp, partial(self._build_index, build))

    def survey(self) -> tuple[bytes, int]:
        return b"".join(map(file_stamp, self._shards.files)), sum(map(file_size, self._shards.files))

    def read(self, row: int, offset: int, size: int, label: int) -> bytes:
        if label < 0:
            Fault(self.index.keys[row]).raise_if_any()
        return self._bytes(size, offset)

    def describe(self, row: int) -> str:
        header = int(offsets_of(self.index.rows[row])) - BLOCK
        shard, offset = self._file.locate(header)
        with suppress(StorageUnavailable):
            return f"{shard}, {name_in(self._bytes(BLOCK, header))} at offset {offset}"
        return f"{shard} at offset {offset}"

    def names(self) -> list[str]:
        identities = self.index.identities
        return [name.decode() for name in identities.tolist()] if identities.dtype.kind == "S" else []

    def sampled_files(self) -> list[Path]:
        return [self.path, *self._shards.files]

    def notes(self) -> list[str]:
        return [*self._shards.notes, *super().notes()]

    def key(self, row: int) -> int:
        return row

    def row_of(self, key: int) -> int:
        return key

    def _index(self, starts: list[int], patience: Patience) -> Index:
        stream = Stream(self._shards, f"Indexing {self.path.name}", patience)
        offsets, numbers, sizes, checksums, faults = (array(code) for code in "qqIIB")
        for sample, number in stream:
            offsets.append(starts[sample.shard] + sample.offset)
            numbers.append(number)
            sizes.append(len(sample.image))
            checksums.append(zlib.crc32(sample.image))
            faults.append(sample.fault)
        stored = np.asarray(numbers)
        identities = np.unique(stored[stored >= 0])
        labels = np.where(stored >= 0, np.searchsorted(identities, stored), -1)
        if stream.labels.are_names:
            identities = np.array([name.encode() for name in stream.labels.names], bytes)
        rows = make_rows(np.asarray(offsets), np.asarray(sizes), labels)
        return make_index(rows, np.asarray(faults), identities, np.asarray(checksums), stream.notes())
