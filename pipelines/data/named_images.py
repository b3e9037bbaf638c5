"""The images of a folder or of a packed set, each with a name that leads back to it."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..runtime.errors import InputError
from ..runtime.outages import Patience, StorageUnavailable
from .dataset import Dataset, Record, open_dataset
from .formats.aligned import AlignedSet, is_aligned_set, read_manifest, source_paths
from .formats.record_file import RecordFile
from .formats.sources import holds_records
from .photos.dead_links import DeadLinks, is_dead_link
from .photos.images import (
    CorruptImage,
    check_header,
    is_image_name,
    is_photo_name,
    read_image_file,
    walk_images,
)
from .photos.left_out import LeftOut

log = logging.getLogger(__name__)

CROP_SIZES = (112, 112), (120, 120)


class NamedImage(NamedTuple):
    name: str
    """A file's path below the folder, a crop's source photo, or a record's `identity/key`."""
    read: Callable[[], bytes]
    """The encoded image, or `CorruptImage`. It waits for storage that is away, and is safe in threads."""


@dataclass(frozen=True)
class NamedImages:
    """There can be millions, so each is made when it is needed."""

    path: Path
    each: Callable[[], Iterator[NamedImage]]
    size: int
    are_crops: bool = False
    """Whether they are known to be aligned already, which is never known of a folder."""
    left_out: Sequence[str] = ()
    """The warnings about a folder's other files."""

    def __iter__(self) -> Iterator[NamedImage]:
        return self.each()

    def __len__(self) -> int:
        return self.size


def named_images(path: Path, *, crops: bool = False) -> NamedImages:
    """Unless they are `crops`, photos in formats that svface cannot read are listed, to be reported."""
    if holds_records(path):
        return named_records(path, open_dataset([path]))
    files, dangling, notes = Patience().retry_on_outage(
        partial(_files, path, is_image_name if crops else is_photo_name)
    )
    for note in notes:
        log.warning("%s: %s", path, note)
    if not files:
        raise InputError(
            f"{path}: is not a folder with {'images' if crops else 'photos'}, nor a data set. Check the path."
        )
    return NamedImages(path, partial(_each_file, path, files, dangling), len(files), left_out=notes)


def named_records(path: Path, dataset: Dataset) -> NamedImages:
    are_crops = is_aligned_set(path) or _first_size(dataset) in CROP_SIZES
    return NamedImages(path, partial(_each_record, dataset), len(dataset), are_crops)


def _files(folder: Path, wanted: Callable[[str], bool]) -> tuple[list[Path], set[Path], list[str]]:
    """The files, those of them that are dead links, and the warnings.

    An aligned set further down shows only its contact sheet, which is nobody's photo.
    """
    if not os.path.isdir(folder):  # noqa: PTH112
        return [], set(), []
    files, dangling, left_out, dead_links = list[Path](), set[Path](), LeftOut(), DeadLinks()
    for entry in walk_images(folder, wanted=lambda _: True):
        file, is_dead = Path(entry.path), is_dead_link(entry)
        if wanted(entry.name):
            files.append(file)
            if is_dead:
                dangling.add(file)
                dead_links.add_image(entry.path)
        elif is_dead:
            dead_links.add_other(entry.path, str(file.relative_to(folder)))
        else:
            left_out.add(str(file.relative_to(folder)))
    parents = {file.parent for file in files}
    if lost := dead_links.lost_volume(len(parents), len(files)):
        raise StorageUnavailable(f"{folder}: {lost}")
    sets = set(filter(is_aligned_set, parents))
    notes = [
        f"left out the aligned set {os.path.relpath(each, folder)}: give it by itself"
        for each in sorted(sets)
    ]
    notes += filter(None, [dead_links.note(), *left_out.notes()])
    return [file for file in files if file.parent not in sets], dangling, notes


def _each_file(folder: Path, files: list[Path], dangling: set[Path]) -> Iterator[NamedImage]:
    patience = Patience()
    for file in files:
        read = partial(read_image_file, file, was_there=file not in dangling)
        yield NamedImage(os.path.relpath(file, folder), partial(patience.retry_on_outage, read))


def source_photos(dataset: Dataset) -> Iterator[str] | None:
    """Each record's photo, for one set that svface has aligned, packed or cleaned."""
    (source,) = dataset.sources
    if isinstance(source, AlignedSet):
        photos, crops = source_paths(source.path), read_manifest(source.path).images
        if photos and len(dataset) != crops:
            raise InputError(
                f"{source.path}: has {len(dataset):,} records for {crops:,} crops, so they cannot be matched "
                "with their photos. Copy the set again."
            )
        return photos
    is_ours = isinstance(source, RecordFile) and source.names()
    return source_paths(source.path.parent, len(dataset)) if is_ours else None


def _each_record(dataset: Dataset) -> Iterator[NamedImage]:
    (source,), patience, photos = dataset.sources, Patience(), source_photos(dataset)
    identities = [] if photos else source.names() or source.index.identities

    def name(record: Record) -> str:
        if photos:
            return next(photos)
        key = source.key(record.row)
        return f"{identities[record.label]}/{key}" if record.label >= 0 else str(key)

    for record in dataset.each_record(range(len(dataset))):
        yield NamedImage(name(record), partial(patience.retry_on_outage, record.read))


def _first_size(dataset: Dataset) -> tuple[int, int] | None:
    for record in dataset.each_record(range(len(dataset))):
        with suppress(CorruptImage):
            return check_header(record.read())
    return None
