"""One or more sets on disk, seen as one sequence of images with dense labels."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..runtime.errors import InputError
from .exclusion import excluded_classes
from .formats.index import offsets_of
from .formats.interface import Reading, Source
from .formats.sources import open_source
from .settings import exclusion_entry

log = logging.getLogger(__name__)

RECORDS_AT_ONCE = 4096
NOTES_LOGGED = 5


class Record(NamedTuple):
    """Where one image is. `label` is its class in the whole data set, or -1 if it is known to be corrupt."""

    source: Source
    row: int
    offset: int
    size: int
    label: int

    def read(self) -> bytes:
        """The image file's bytes, or `CorruptImage`. In an outage, `StorageUnavailable`."""
        return self.source.read(self.row, self.offset, self.size, self.label)

    def explain(self, cause: Exception) -> str:
        return f"{self.source.describe(self.row)}: {cause}"


class _Member:
    """One set without its excluded classes, its labels counted from `first_label`."""

    def __init__(self, source: Source, excluded: list[int], first_label: int) -> None:
        self.source = source
        # The extra last entry serves the label -1: corrupt records stay, so that they are counted and named.
        is_kept = np.ones(len(source.index.identities) + 1, bool)
        is_kept[excluded] = False
        self.num_classes = int(is_kept.sum()) - 1
        self.labels = np.cumsum(is_kept, dtype=np.int32) + (first_label - 1)
        self.labels[-1] = -1
        self.rows = None
        if excluded:
            rows = np.flatnonzero(is_kept[source.index.rows["label"]])
            self.rows = rows.astype(np.min_scalar_type(len(source.index.rows)))
        self.size = len(source.index.rows if self.rows is None else self.rows)
        lost = np.flatnonzero(~is_kept).astype("<i8")
        self.digest = hashlib.sha256(source.index.digest.tobytes() + lost.tobytes()).digest()

    def all_labels(self) -> np.ndarray:
        labels = self.labels[self.source.index.rows["label"]]
        return labels if self.rows is None else labels[self.rows]

    def records(self, indices: np.ndarray) -> list[Record]:
        rows = indices if self.rows is None else self.rows[indices]
        found = self.source.index.rows[rows]
        columns = rows, offsets_of(found), found["size"], self.labels[found["label"]]
        return [Record(self.source, *values) for values in np.stack(columns, axis=1).tolist()]


class Dataset:
    """Made by `open_dataset`. Its length includes corrupt records, which the loader replaces."""

    def __init__(self, paths: Sequence[Path], exclude: Sequence[str], reading: Reading | None = None) -> None:
        self.paths, reading = list(paths), reading or Reading()
        self.sources = [
            reading.patience.retry_on_outage(partial(open_source, path, reading)) for path in paths
        ]
        self.num_classes = 0
        self._members = []
        exclusions = excluded_classes(self.sources, exclude, reading)
        for source, excluded in zip(self.sources, exclusions, strict=True):
            self._members.append(_Member(source, excluded, self.num_classes))
            self.num_classes += self._members[-1].num_classes
        self._starts = np.cumsum([0] + [member.size for member in self._members])
        self.fingerprint = hashlib.sha256(b"".join(member.digest for member in self._members)).hexdigest()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def descriptors(self) -> list[int]:
        """A process that inherits these file descriptors reads the same files through a pickled data set."""
        return [file.descriptor for source in self.sources for file in source.open_files()]

    def records(self, indices: np.ndarray) -> list[Record]:
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        found = {
            owner: iter(self._members[owner].records(indices[owners == owner] - self._starts[owner]))
            for owner in set(owners.tolist())
        }
        return [next(found[owner]) for owner in owners.tolist()]

    def each_record(self, indices: np.ndarray | range) -> Iterator[Record]:
        """As `records`, for any number of them in bounded memory."""
        for start in range(0, len(indices), RECORDS_AT_ONCE):
            yield from self.records(np.asarray(indices[start : start + RECORDS_AT_ONCE]))

    def some_of_each(self, classes: range, most: int) -> np.ndarray:
        """The indices of the first `most` images of each of these classes, class by class."""
        labels = np.concatenate([member.all_labels() for member in self._members])
        indices = np.flatnonzero((labels >= classes.start) & (labels < classes.stop))
        indices = indices[labels[indices].argsort(kind="stable")]
        labels = labels[indices]
        return indices[np.arange(len(indices)) - np.searchsorted(labels, labels) < most]


def open_dataset(
    paths: Sequence[Path], exclude: Sequence[str | int | Path] = (), person_depth: int = 1
) -> Dataset:
    """Open sets of any format as one data set. Each set's labels follow those of the set before it."""
    absolute = [Path(path).absolute() for path in paths]
    return checked(Dataset(absolute, list(map(exclusion_entry, exclude)), Reading(person_depth)))


def checked(dataset: Dataset) -> Dataset:
    """Refuse a data set that cannot be trained on, and warn of what is odd about it."""
    if not dataset.sources:
        raise InputError("data.train: names no data. Give a RecordIO set or one folder per identity.")
    seen = set()
    for source in dataset.sources:
        if (digest := source.index.digest.tobytes()) in seen:
            log.warning("%s: is in data.train twice, so each identity in it is two classes", source.path)
        seen.add(digest)
        if not len(source.index.identities):
            hint = f" ({source.notes()[0]})" if source.notes() else ""
            raise InputError(
                f"{source.path}: has no valid record with a label{hint}. "
                "Run `svface inspect` on it for the causes."
            )
        notes = source.notes()
        if len(notes) > NOTES_LOGGED:
            notes[NOTES_LOGGED:] = [f"and {len(notes) - NOTES_LOGGED:,} more: run `svface inspect`"]
        for note in notes:
            log.warning("%s: %s", source.path, note)
    if not dataset.num_classes:
        raise InputError("data.exclude: leaves no identity to train on. Exclude fewer.")
    return dataset
