"""Images with the name of each one's person, from a folder of people, a data set or a list."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..runtime.errors import InputError
from ..runtime.outages import Patience
from ..runtime.rows import plain_name
from .crops import ImageList, fail_on
from .dataset import open_dataset
from .formats.aligned import is_aligned_set, skipped_photos
from .formats.sources import holds_records
from .named_images import NamedImage, named_images, named_records
from .photos.image_lists import read_identities
from .photos.images import is_photo_name, read_image_file
from .photos.nesting import Nesting, person_of

log = logging.getLogger(__name__)

LAYOUTS = "Give one folder per person, a data set, or a list of paths and people."


@dataclass(frozen=True)
class Labelled:
    path: Path
    images: list[NamedImage]
    people: list[str]
    are_crops: bool = False
    """Whether they are known to be aligned already."""
    unaligned: Sequence[tuple[str, str, str]] = ()
    """The path, person and reason of each photo that `svface align` skipped when it made this set."""

    @property
    def names(self) -> list[str]:
        return [image.name for image in self.images]


def open_labelled(path: Path, images: Path | None = None, person_depth: int = 1) -> Labelled:
    """`images` is the folder that a list's paths start from."""
    is_list = os.path.isfile(path) and not holds_records(path)  # noqa: PTH113 (Path's can raise)
    if is_list and (is_photo_name(path.name) or path.suffix.lower() == ".bin"):
        raise InputError(f"{path}: does not say whom it shows. {LAYOUTS}")
    if images and not is_list:
        raise InputError(f"--images: is for a list, and {path} is none. Drop it.")
    if is_list:
        return _from_list(path, images)
    return _from_set(path) if holds_records(path) else _from_folder(path, person_depth)


def _from_folder(folder: Path, depth: int) -> Labelled:
    images, people, strays, nesting = [], [], [], Nesting(folder, depth)
    for image in named_images(folder):
        nesting.add(image.name)
        if person := person_of(image.name, depth):
            images.append(image)
            people.append(plain_name(person))
        else:
            strays.append(image.name)
    if not images:
        raise InputError(f"{folder}: its images, such as {strays[0]}, are in no person's folder. {LAYOUTS}")
    if strays:
        text = "%s: left out %d image(s) that are in no person's folder, such as %s"
        log.warning(text, folder, len(strays), strays[0])
    if warning := nesting.warning():
        log.warning("%s: %s", folder, warning)
    return Labelled(folder, images, people)


def _from_set(path: Path) -> Labelled:
    dataset = open_dataset([path])
    (source,), named = dataset.sources, named_records(path, dataset)
    identities = source.names() or list(map(str, source.index.identities.tolist()))
    labels = source.index.rows["label"].tolist()
    images = [image for image, label in zip(named, labels, strict=True) if label >= 0]
    people = [plain_name(identities[label]) for label in labels if label >= 0]
    if len(images) < len(labels):
        text = "%s: left out %d corrupt record(s). `svface inspect` names them."
        log.warning(text, path, len(labels) - len(images))
    skipped = list(skipped_photos(path)) if is_aligned_set(path) else []
    return Labelled(path, images, people, named.are_crops, _with_people(skipped, images, people))


def _with_people(
    skipped: list[tuple[str, str]], images: list[NamedImage], people: list[str]
) -> list[tuple[str, str, str]]:
    """The table of skipped photos has no person, so folders tell, if the set's folders are its people."""
    depth = people[0].count("/") + 1
    by_folder = all(
        plain_name(person_of(i.name, depth)) == who for i, who in zip(images, people, strict=True)
    )
    return [(path, plain_name(person_of(path, depth)) if by_folder else "", why) for path, why in skipped]


def _from_list(file: Path, folder: Path | None) -> Labelled:
    names, people = read_identities(file, folder)
    listed, patience = ImageList.below(folder, file, names), Patience()
    sources = [listed.crop(at).source for at in range(len(names))]
    missing = [str(each) for each in sources if isinstance(each, Path) and not os.path.exists(each)]  # noqa: PTH110
    fail_on(missing, len(names), file, "are missing. Restore them, or name their folder with --images.")
    reads = (
        partial(bytes, each)
        if isinstance(each, bytes)
        else partial(patience.retry_on_outage, partial(read_image_file, each))
        for each in sources
    )
    are_crops = bool(folder and is_aligned_set(folder))
    return Labelled(file, list(map(NamedImage, names, reads)), people, are_crops)
