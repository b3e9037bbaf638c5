"""`open_images`: the one way in for every command that takes images."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from ..runtime.errors import InputError
from ..runtime.job import Job
from ..runtime.outages import Patience
from .dataset import log_notes
from .formats.bin_file import open_bin
from .formats.sources import holds_records, is_list, why_missing
from .photos.image_lists import read_image_list
from .photos.image_set import MISSING, ImageFiles, ImageSet, ListedFiles
from .photos.images import PHOTO_SUFFIXES
from .photos.listing import each_once, list_files, none_exists, without_nobody
from .photos.names import join_spellings
from .photos.reading import Reading
from .record_images import ListedRecords, Records, open_records

KINDS = "Give one folder per person, a data set, or a list of paths and people."


def open_images(
    path: Path, reading: Reading | None = None, *, people: bool = False, quiet: bool = False
) -> ImageSet:
    """Open a folder, a list, a packed set, a .bin or one photo.

    Args:
        people: label the images with their people, and leave out the files that have none.
        quiet: do not warn of the set's notes, since the caller reports them.
    """
    reading = reading or Reading()
    images = reading.patience.retry_on_outage(partial(_open, path, reading, people))
    if not len(images):
        if not people:
            raise InputError(f"{path}: is not a folder with photos, nor a data set. Check the path.")
        hint = f" ({images.notes[0]})" if images.notes else ""
        remedy = "Lower --person-depth." if (reading.person_depth or 1) > 1 else KINDS
        raise InputError(f"{path}: holds no usable image of any person{hint}. {remedy}")
    log_notes(path, () if quiet else images.notes)
    return replace(images, patience=reading.patience)


def open_photos(
    path: Path,
    job: Job,
    root: Path | None = None,
    depth: int | None = None,
    *,
    crops: bool = False,
    people: bool = False,
) -> ImageSet:
    """Open a command's images on every rank of its job.

    Unless they are `crops`, photos in formats that svface cannot decode are listed too, to be reported.
    """
    reading = Reading(depth, root, suffixes=None if crops else PHOTO_SUFFIXES, patience=Patience(job=job))
    opened = cache(partial(open_images, path, reading, people=people))
    job.agreed(lambda: len(opened()), path)
    return opened()


def images_named(file: Path, names: Sequence[str], reading: Reading, folder: Path | None = None) -> ImageSet:
    """Return the images that a benchmark's list names, in its order. None is looked for yet.

    They are in `reading.images`, or else below `folder`, or else beside the list.
    """
    if reading.images and holds_records(reading.images):
        whole = open_images(reading.images, replace(reading, images=None))
        assert isinstance(whole.store, Records)
        store = ListedRecords(whole.store, names)
        return ImageSet(file, store, range(len(names)), are_crops=whole.are_crops, patience=reading.patience)
    files = ListedFiles(reading.images or folder or file.parent, names)
    return ImageSet(file, files, range(len(names)), patience=reading.patience)


def _open(path: Path, reading: Reading, people: bool) -> ImageSet:
    if reading.images and not is_list(path) and os.path.exists(path):  # noqa: PTH110 (Path's can raise)
        raise InputError(f"--images: is for a list of paths, and {path} is not one. Drop it.")
    if holds_records(path):
        if (reading.person_depth or 1) > 1:
            raise InputError(f"--person-depth: is for folders and bare paths, and {path} is a set. Drop it.")
        return open_records(path, reading if people else replace(reading, unlabelled=True))
    if reading.images and holds_records(reading.images):
        return _open_listed_records(path, reading, people)
    if os.path.isdir(path) or is_list(path):  # noqa: PTH112
        images = list_files(path, reading, people=people)
        if not people or reading.as_first_release:
            return images
        labels, names = join_spellings(images.people)
        return replace(images, labels=labels[images.labels], people=names)
    if not os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"{path}: {why_missing(path)}. Give a folder of photos, a data set or a list.")
    if people:
        raise InputError(f"{path}: does not say whom it shows. {KINDS}")
    if path.suffix.lower() == ".bin":
        return open_bin(path)[0]
    return ImageSet(path, ImageFiles(path.parent, [path.name]), range(1))


def _open_listed_records(file: Path, reading: Reading, people: bool) -> ImageSet:
    assert reading.images
    listed = each_once(
        file, reading.images, read_image_list(file, reading.images, people=people, depth=reading.person_depth)
    )
    assert isinstance(listed.store, ImageFiles)
    found = images_named(file, listed.store.names, replace(reading, person_depth=None))
    images = replace(listed, store=found.store, are_crops=found.are_crops)
    if all(images.stamp(at) == MISSING for at in range(len(images))):
        raise none_exists(file, images.describe(0))
    return without_nobody(images) if people else images
