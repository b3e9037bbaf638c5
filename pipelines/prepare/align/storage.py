"""Where an alignment's photos are read from: files, or the records of a packed set."""

import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...data.dataset import open_dataset
from ...data.formats.aligned import is_aligned_set
from ...data.formats.sources import holds_records
from ...data.photos.images import CorruptImage, decode_image, is_photo_name, read_image_file
from ...runtime.errors import InputError
from ...runtime.outages import StorageUnavailable
from .options import AlignOptions


@dataclass(frozen=True)
class Files:
    root: Path
    """The folder that the photos' paths start from."""
    skip_missing: bool = False

    def full_path(self, path: bytes) -> bytes:
        return os.path.join(os.fsencode(self.root), path)  # noqa: PTH118 (a Path for each photo is slow)

    def read(self, path: bytes, was_there: bool) -> bytes:
        try:
            return read_image_file(self.full_path(path), was_there=was_there and not self.skip_missing)
        except StorageUnavailable as away:
            if not isinstance(away.__cause__, FileNotFoundError | NotADirectoryError):
                raise
            raise StorageUnavailable(
                f"{os.fsdecode(self.full_path(path))}: was there when the photos were listed, and is not on "
                f"{socket.gethostname()} now (if it was removed on purpose, add --skip-missing)"
            ) from away


class Records:
    """A photo's path is `identity/key`, as `detect` and `embed` name it."""

    def __init__(self, path: Path) -> None:
        self._dataset = open_dataset([path])
        self.fingerprint = self._dataset.fingerprint

    def listed(self) -> Iterator[tuple[str, str]]:
        """Each record's path and identity."""
        (source,) = self._dataset.sources
        identities = source.names() or source.index.identities
        for record in self._dataset.each_record(range(len(self._dataset))):
            key = source.key(record.row)
            person = str(identities[record.label]) if record.label >= 0 else ""
            yield f"{person}/{key}" if person else str(key), person

    def read(self, path: bytes, was_there: bool) -> bytes:
        row = self._dataset.sources[0].row_of(int(path.rpartition(b"/")[2]))
        return self._dataset.records(np.array([row]))[0].read()


Storage = Files | Records


def is_back(storage: Storage, path: bytes) -> bool:
    """Whether a photo that was skipped as unreadable decodes now: it was away, or has been repaired."""
    try:
        decode_image(storage.read(path, was_there=False))
    except CorruptImage:
        return False
    return True


def open_storage(options: AlignOptions) -> Storage:
    photos = options.photos
    is_folder, is_set = os.path.isdir(photos), holds_records(photos)  # noqa: PTH112 (Path's can raise)
    if options.images and (is_folder or is_set):
        raise InputError(f"--images: is for a list of paths, and {photos} is not one. Drop it.")
    if options.person_depth != 1 and (is_set or not is_folder):
        raise InputError(f"--person-depth: is for a folder of photos, and {photos} is not one. Drop it.")
    if is_aligned_set(photos):
        raise InputError(f"{photos}: is aligned already, and `train` reads it as it is. Give the photos.")
    if is_set:
        return Records(photos)
    if not is_folder and (not os.path.isfile(photos) or is_photo_name(photos.name)):  # noqa: PTH113
        raise InputError(
            f"{photos}: is neither a folder nor a list. Give a folder with one subfolder per "
            "identity, a text file with a path and an identity in each row, or a RecordIO set."
        )
    return Files(absolute(photos if is_folder else options.images or photos.parent), options.skip_missing)


def absolute(path: Path) -> Path:
    return path.resolve() if ".." in path.parts else path.absolute()
