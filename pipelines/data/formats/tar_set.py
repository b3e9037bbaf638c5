"""A training set of plain WebDataset tars, read in place."""

import zlib
from array import array
from contextlib import suppress
from functools import partial

import numpy as np

from ...runtime.outages import Patience, StorageUnavailable
from ...runtime.stored import file_size
from .index import Index, dense_labels, make_index, make_rows, offsets_of
from .interface import PackedSource
from .open_file import JoinedFiles
from .samples import Fault
from .shards import Shards
from .stream import Stream
from .tar_members import BLOCK, name_in


class TarSet(PackedSource):
    """Plain tars as a training set. A sample's key is its row, so the index's keys hold each `Fault`."""

    _file: JoinedFiles

    def __init__(self, shards: Shards, patience: Patience) -> None:
        super().__init__(shards.path, shards.files)
        self._shards, self._file = shards, JoinedFiles(shards.files, list(map(file_size, shards.files)))
        self.sampled_files = shards.files
        self._load_index(partial(self._index, patience))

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

    def notes(self) -> list[str]:
        return [*self._shards.notes, *super().notes()]

    def key(self, row: int) -> int:
        return row

    def _index(self, patience: Patience) -> Index:
        stream = Stream(self._shards, f"Indexing {self.path.name}", patience)
        offsets, numbers, sizes, checksums, faults = (array(code) for code in "qqIIB")
        for sample, number in stream:
            offsets.append(self._file.starts[sample.shard] + sample.offset)
            numbers.append(number)
            sizes.append(len(sample.image))
            checksums.append(zlib.crc32(sample.image))
            faults.append(sample.fault)
        stored = np.asarray(numbers)
        identities, labels = dense_labels(stored, is_valid=stored >= 0)
        if stream.labels.are_names:
            identities = np.array([name.encode() for name in stream.labels.names], bytes)
        rows = make_rows(np.asarray(offsets), np.asarray(sizes), labels)
        return make_index(rows, np.asarray(faults), identities, np.asarray(checksums), stream.notes())
