"""Where an alignment's photos are read from: files, or the records of a packed set."""

import os
import socket
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...data.forgotten import FORGOTTEN, read_forgotten, without_forgotten
from ...data.formats.aligned import skipped_photos
from ...data.formats.sources import holds_records, is_list
from ...data.formats.stamps import PHOTO_STAMP, short_digest
from ...data.open_images import open_images
from ...data.photos.folders import is_aligned_set
from ...data.photos.image_set import ImageSet, file_stamp
from ...data.photos.images import PHOTO_SUFFIXES, CorruptImage, decode_image, read_image_file
from ...data.photos.reading import Reading
from ...data.record_images import Records
from ...inference.cropping import UNREADABLE
from ...runtime.errors import InputError
from ...runtime.outages import Patience, StorageUnavailable
from .options import AlignOptions
from .outcomes import Photo


class PhotoStorage:
    """Reads the photos by the paths in a plan. Files are listed only to make one, and on one rank."""

    def __init__(self, options: AlignOptions, patience: Patience) -> None:
        self.options, photos = options, options.photos
        self._reading = Reading(
            options.person_depth, options.images, suffixes=PHOTO_SUFFIXES, patience=patience,
            allow_dead_links=options.skip_missing,
        )  # fmt: skip
        if is_aligned_set(photos):
            raise InputError(f"{photos}: is aligned already, and `train` reads it as it is. Give the photos.")
        if options.images and holds_records(options.images):
            raise InputError(f"--images: {options.images} is a set. Give it as PHOTOS, without a list.")
        self.root = (options.images or photos.parent) if is_list(photos) else photos
        self._set, self.dataset, self._forgotten = None, None, read_forgotten(options.out)
        if not is_list(photos) and (options.images or holds_records(photos) or not os.path.isdir(photos)):  # noqa: PTH112
            images = open_images(photos, self._reading, people=True)  # it explains anything that is no set
            assert isinstance(images.store, Records)
            self.dataset = images.store.dataset
            self._set = replace(images, store=Records(self.dataset, by_photo=False))

    def list(self, *, as_first_release: bool = False) -> ImageSet:
        """Return the photos as they are now, but for those that were erased from the set."""
        reading = self._reading.first_release() if as_first_release else self._reading
        images = self._set or open_images(self.options.photos, reading, people=True, quiet=as_first_release)
        return without_forgotten(images, self.options.out)

    def refuse_erased(self, path: bytes, digest: bytes) -> None:
        """Refuse a photo that was erased from the set under another path, as after its folder was renamed."""
        if self._forgotten.has_file(digest):
            raise InputError(
                f"{Path(self.root, os.fsdecode(path))}: is a photo that `svface forget` erased from "
                f"{self.options.out}. Delete all photos of that person. If they have agreed again, delete "
                f"{self.options.out / FORGOTTEN} instead."
            )

    def read(self, path: bytes, was_there: bool) -> bytes:
        if self.dataset:
            return self.dataset.record(self.dataset.sources[0].row_of(int(path.rpartition(b"/")[2]))).read()
        file = Path(self.root, os.fsdecode(path))
        try:
            return read_image_file(file, was_there=was_there and not self.options.skip_missing)
        except StorageUnavailable as away:
            if not isinstance(away.__cause__, FileNotFoundError | NotADirectoryError):
                raise
            raise StorageUnavailable(
                f"{file}: was there when the photos were listed, and is not on {socket.gethostname()} now "
                "(if it was removed on purpose, add --skip-missing)"
            ) from away

    def stamps(self, photos: Sequence[Photo]) -> np.ndarray:
        """Return each photo's `PHOTO_STAMP` without its `content`, for which it would have to be read."""
        rows, root = [], os.fsencode(self.root) + b"/"
        for _, path, _, points, _ in photos:
            file = path if path.startswith(b"/") else root + path
            state = self.dataset.fingerprint.encode() if self.dataset else file_stamp(os.fsdecode(file))
            stamp = short_digest(b"\0".join([path, state, points or b""]))
            rows.append((short_digest(path), stamp, b"", short_digest(points) if points else b""))
        return np.array(rows, PHOTO_STAMP)

    def repaired_photo(self) -> str | None:
        """Return a photo that the set has skipped as unreadable and that decodes now, if there is one."""
        unread = (path for path, reason in skipped_photos(self.options.out) if reason == UNREADABLE)
        return next((path for path in unread if self.is_back(os.fsencode(path))), None)

    def is_back(self, path: bytes) -> bool:
        """Return whether a photo that was skipped as unreadable decodes now, as after an outage."""
        try:
            decode_image(self.read(path, was_there=False))
        except CorruptImage:
            return False
        return True
