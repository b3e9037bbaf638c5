"""The records of a packed set as an `ImageSet`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..runtime.errors import InputError
from ..runtime.outages import Patience
from .dataset import Dataset
from .formats.aligned import AlignedSet, skipped_photos, source_paths
from .formats.record_file import RecordFile
from .photos.folders import is_aligned_set
from .photos.image_set import MISSING, ImageSet, ImageStore
from .photos.images import CorruptImage, check_header
from .photos.names import plain_name, plain_path, stem
from .photos.nesting import person_of
from .photos.reading import Reading
from .photos.strings import StringIndex, Strings

CROP_SIZES = (112, 112), (120, 120)


class SkippedPhoto(NamedTuple):
    path: str
    person: str
    reason: str


@dataclass(frozen=True)
class Records(ImageStore):
    """A data set's records. A crop that svface made is named by its photo, any other as `identity/key`."""

    dataset: Dataset
    by_photo: bool = True
    """False names all by their keys, by which an alignment's plan finds them again."""
    by_key_alone: bool = False
    """Leave the identity out of a name, as decisions.csv does. This needs a whole, single set."""

    def name(self, row: int) -> str:
        if self.by_photo and self.photos:
            return self.photos[row]
        if self.by_key_alone:
            return str(self.dataset.sources[0].key(row))
        record = self.dataset.record(row)
        key = record.source.key(record.row)
        return f"{self.people[record.label]}/{key}" if record.label >= 0 else str(key)

    def read(self, row: int, was_there: bool) -> bytes:
        return self.dataset.record(row).read()

    def describe(self, row: int) -> str:
        record = self.dataset.record(row)
        return record.source.describe(record.row)

    def stamp(self, row: int, was_there: bool) -> bytes:
        return f"{self.dataset.fingerprint} {row}".encode()

    @cached_property
    def people(self) -> list[str]:
        return self.dataset.names()

    @cached_property
    def photos(self) -> Strings:
        """Each record's photo, for a set that svface has aligned, packed or cleaned."""
        (source,), count = self.dataset.sources, len(self.dataset)
        if not isinstance(source, AlignedSet):
            is_ours = isinstance(source, RecordFile) and source.names()
            return Strings((is_ours and source_paths(source.path.parent, count)) or ())
        if (photos := Strings(source_paths(source.path) or ())) and len(photos) != count:
            raise InputError(
                f"{source.path}: has {count:,} records for {len(photos):,} crops, so they cannot be matched "
                "with their photos. Copy the set again."
            )
        return photos


@dataclass(frozen=True)
class ListedRecords(ImageStore):
    """The records that a list names. They are looked for only when they are needed."""

    records: Records
    names: Sequence[str]

    def name(self, row: int) -> str:
        found = self._find(row)
        return self.names[row] if found is None else self.records.name(found)

    def read(self, row: int, was_there: bool) -> bytes:
        if (found := self._find(row)) is None:
            raise CorruptImage("the set has no such image")
        return self.records.read(found, was_there)

    def describe(self, row: int) -> str:
        return os.path.join(self.records.dataset.paths[0], self.name(row))  # noqa: PTH118

    def stamp(self, row: int, was_there: bool) -> bytes:
        return MISSING if (found := self._find(row)) is None else self.records.stamp(found, was_there)

    def _find(self, row: int) -> int | None:
        found = self._by_stem.find(stem(name := plain_path(self.names[row])))
        return min(found, key=lambda at: self.records.name(at) != name, default=None)

    @cached_property
    def _by_stem(self) -> StringIndex:
        return StringIndex(len(self.records.dataset), lambda row: stem(self.records.name(row)))


def dataset_images(dataset: Dataset, patience: Patience) -> ImageSet:
    """Return a training set's images, without their names or people."""
    return ImageSet(dataset.paths[0], Records(dataset), range(len(dataset)), patience=patience)


def open_records(path: Path, reading: Reading) -> ImageSet:
    """Open RecordIO, an aligned set or plain tars."""
    dataset = Dataset([path.absolute()], (), reading)
    store = Records(dataset)
    are_crops = (
        is_aligned_set(path) or reading.patience.retry_on_outage(lambda: _first_size(dataset)) in CROP_SIZES
    )
    return ImageSet(
        path, store, range(len(dataset)), dataset.labels(), store.people, are_crops,
        notes=dataset.sources[0].notes(), patience=reading.patience,
    )  # fmt: skip


def unaligned_photos(images: ImageSet) -> list[SkippedPhoto]:
    """Return the photos that `svface align` skipped, if it made this set.

    Its table has no person, so their folders tell, if the set's folders are its people.
    """
    if not (is_aligned_set(images.path) and (skipped := list(skipped_photos(images.path)))):
        return []
    depth = images.people[0].count("/") + 1

    def owner(path: str) -> str:
        return plain_name(person_of(path, depth))

    by_folder = all(owner(images.name(at)) == images.person(at) for at in range(len(images)))
    return [SkippedPhoto(path, owner(path) if by_folder else "", reason) for path, reason in skipped]


def _first_size(dataset: Dataset) -> tuple[int, int] | None:
    for record in dataset:
        with suppress(CorruptImage):
            return check_header(record.read())
    return None
