"""One or more sets on disk, seen as one sequence of images with dense labels."""

import bisect
import hashlib
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..runtime.errors import InputError
from .classes import LEFT_OUT, first_namesakes
from .exclusion import excluded_classes
from .formats.index import offsets_of
from .formats.interface import Source
from .formats.sources import open_source
from .photos.reading import Reading
from .settings import exclusion_entry

log = logging.getLogger(__name__)

NOTES_LOGGED = 5


class Record(NamedTuple):
    """Where one image is. `label` is its class in the whole data set, or -1 if it is known to be corrupt."""

    source: Source
    row: int
    offset: int
    size: int
    label: int

    def read(self) -> bytes:
        """Return the image's file, or raise `CorruptImage`. An outage is `StorageUnavailable`."""
        return self.source.read(self.row, self.offset, self.size, self.label)

    def explain(self, cause: Exception) -> str:
        return f"{self.source.describe(self.row)}: {cause}"


class TrainingSet:
    """One set of a data set, without its excluded identities."""

    def __init__(self, source: Source, joins: np.ndarray, start: int, classes: np.ndarray) -> None:
        """`joins` is its part of `first_namesakes`, from the identity `start` on. `classes` numbers them."""
        self.source = source
        # The extra last entry serves the label -1: corrupt records stay, so that they are counted and named.
        is_kept = np.append(joins != LEFT_OUT, True)
        self.classes = np.append(np.where(is_kept[:-1], classes[joins], np.int32(-1)), np.int32(-1))
        """The class of each of the set's labels, or -1 for one that is excluded."""
        self.rows = None
        if not is_kept.all():
            rows = np.flatnonzero(is_kept[source.index.rows["label"]])
            self.rows = rows.astype(np.min_scalar_type(len(source.index.rows)))
        self.size = len(source.index.rows if self.rows is None else self.rows)
        changes = [np.flatnonzero(~is_kept)]
        if (is_kept[:-1] & (joins != np.arange(start, start + len(joins)))).any():
            changes.append(joins)
        self.digest = hashlib.sha256(
            source.index.digest.tobytes() + np.concatenate(changes, dtype="<i8").tobytes()
        ).digest()

    @property
    def people(self) -> int:
        """The number of classes that have images in this set."""
        return len(np.unique(self.classes)) - 1

    def all_labels(self) -> np.ndarray:
        labels = self.classes[self.source.index.rows["label"]]
        return labels if self.rows is None else labels[self.rows]

    def records(self, indices: np.ndarray) -> list[Record]:
        rows = indices if self.rows is None else self.rows[indices]
        found = self.source.index.rows[rows]
        columns = rows, offsets_of(found), found["size"], self.classes[found["label"]]
        return [Record(self.source, *values) for values in np.stack(columns, axis=1).tolist()]


class Dataset:
    """Several training sets as one sequence of images. Its length includes corrupt records."""

    def __init__(self, paths: Sequence[Path], exclude: Sequence[str], reading: Reading | None = None) -> None:
        self.paths, reading = list(paths), reading or Reading()
        self.sources = [
            reading.patience.retry_on_outage(partial(open_source, path, reading)) for path in paths
        ]
        joins = first_namesakes(self.sources, excluded_classes(self.sources, exclude, reading), reading)
        starts = np.cumsum([0, *map(len, joins)]).tolist()
        is_class = np.concatenate([np.empty(0, int), *joins]) == np.arange(starts[-1])
        self.num_classes, classes = int(is_class.sum()), np.cumsum(is_class, dtype=np.int32) - 1
        self.sets = [TrainingSet(*each, classes) for each in zip(self.sources, joins, starts, strict=False)]
        self._starts = np.cumsum([0] + [member.size for member in self.sets])
        self.fingerprint = hashlib.sha256(b"".join(member.digest for member in self.sets)).hexdigest()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __iter__(self) -> Iterator[Record]:
        return map(self.record, range(len(self)))

    def descriptors(self) -> list[int]:
        """Return the open files, which a process must inherit to read a pickled data set."""
        return [file.descriptor for source in self.sources for file in source.open_files()]

    def sampled_files(self) -> list[Path]:
        """Return the sets' paths and a sample of their files, by whose modes an output is kept private."""
        return [
            *self.paths,
            *(file for source in self.sources for file in (source.path, *source.sampled_files)),
        ]

    def labels(self) -> np.ndarray:
        """Return each image's class, or -1 for a record that is known to be corrupt."""
        return np.concatenate([member.all_labels() for member in self.sets])

    def names(self) -> list[str]:
        """Return each class's name, or else its label as it is stored. No identity may be excluded."""
        names: dict[int, str] = {}
        for member in self.sets:
            spellings = member.source.names() or map(str, member.source.index.identities.tolist())
            for label, name in zip(member.classes.tolist(), spellings, strict=False):
                names.setdefault(label, name)
        return list(names.values())

    def record(self, index: int) -> Record:
        """Return one record, far quicker than `records` does."""
        owner = bisect.bisect(self._starts, index) - 1
        member, row = self.sets[owner], index - int(self._starts[owner])
        row = row if member.rows is None else int(member.rows[row])
        low, high, size, label = member.source.index.rows[row].item()
        return Record(member.source, row, high << 32 | low, size, int(member.classes[label]))

    def records(self, indices: np.ndarray) -> list[Record]:
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        found = {
            owner: iter(self.sets[owner].records(indices[owners == owner] - self._starts[owner]))
            for owner in set(owners.tolist())
        }
        return [next(found[owner]) for owner in owners.tolist()]

    def some_of_each(self, classes: range, most: int) -> np.ndarray:
        """Return the indices of the first `most` images of each of these classes, class by class."""
        labels = self.labels()
        indices = np.flatnonzero((labels >= classes.start) & (labels < classes.stop))
        indices = indices[labels[indices].argsort(kind="stable")]
        labels = labels[indices]
        return indices[np.arange(len(indices)) - np.searchsorted(labels, labels) < most]


def open_dataset(
    paths: Sequence[Path], exclude: Sequence[str | int | Path] = (), person_depth: int | None = None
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
            text = "%s: is in data.train twice, so each identity is two classes unless names join them"
            log.warning(text, source.path)
        seen.add(digest)
        if not len(source.index.identities):
            hint = f" ({source.notes()[0]})" if source.notes() else ""
            raise InputError(
                f"{source.path}: has no valid record with a label{hint}. "
                "Run `svface inspect` on it for the causes."
            )
        log_notes(source.path, source.notes())
    if not dataset.num_classes:
        raise InputError("data.exclude: leaves no identity to train on. Exclude fewer.")
    return dataset


def log_notes(path: Path, notes: Sequence[str]) -> None:
    """Warn of what is odd about a set, in a few lines at most."""
    more = [f"and {len(notes) - NOTES_LOGGED:,} more: run `svface inspect`"] * (len(notes) > NOTES_LOGGED)
    for note in *notes[:NOTES_LOGGED], *more:
        log.warning("%s: %s", path, note)
