"""The images of a folder, a RecordIO set or an aligned set, each with a name that leads back to it."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .aligned import is_aligned_set
from .dataset import Dataset, Record, open_dataset
from .images import BrokenImage, check_header, find_photos, read_image_file

CROP_SIZES = (112, 112), (120, 120)


class NamedImage(NamedTuple):
    name: str
    """A file's path below the folder, a crop's source photo, or a record's `identity/key`."""
    read: Callable[[], bytes]
    """The encoded image, or `BrokenImage`. It is safe in threads."""


@dataclass(frozen=True)
class NamedImages:
    """There can be millions, so each is made when it is needed."""

    each: Callable[[], Iterator[NamedImage]]
    size: int
    are_crops: bool = False
    """Known to be aligned already. Of a folder that is never known."""

    def __iter__(self) -> Iterator[NamedImage]:
        return self.each()

    def __len__(self) -> int:
        return self.size


def holds_records(path: Path) -> bool:
    """Whether it is a RecordIO set or an aligned set, and no folder of image files."""
    is_rec_file = path.suffix.lower() == ".rec" and not os.path.isdir(path)  # noqa: PTH112 (Path's can raise)
    return is_rec_file or os.path.lexists(path / "train.rec") or is_aligned_set(path)


def named_images(path: Path) -> NamedImages:
    if holds_records(path):
        dataset = open_dataset([path])
        are_crops = is_aligned_set(path) or _first_size(dataset) in CROP_SIZES
        return NamedImages(partial(_each_record, dataset), len(dataset), are_crops)
    files = find_photos(path)
    return NamedImages(partial(_each_file, path, files), len(files))


def _each_file(folder: Path, files: list[Path]) -> Iterator[NamedImage]:
    return (NamedImage(os.path.relpath(file, folder), partial(read_image_file, file)) for file in files)


def _each_record(dataset: Dataset) -> Iterator[NamedImage]:
    (source,) = dataset.sources
    identities = source.names() or source.index.identities

    def name(record: Record) -> str:
        key = source.index.keys[record.row]
        return f"{identities[record.label]}/{key}" if record.label >= 0 else str(key)

    return (NamedImage(name(record), record.read) for record in dataset.each_record(range(len(dataset))))


def _first_size(dataset: Dataset) -> tuple[int, int] | None:
    for record in dataset.each_record(range(len(dataset))):
        with suppress(BrokenImage):
            return check_header(record.read())
    return None
