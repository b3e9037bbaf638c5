"""Aligned face crops, kept encoded until they are needed."""

import itertools
import os
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from ..runtime.errors import InputError
from ..runtime.progress import progress
from .formats.sources import holds_records
from .named_images import NamedImage, named_images
from .photos.image_lists import plain_path, stem
from .photos.images import CorruptImage, decode_image, is_photo_name, read_image_file
from .photos.template import TEMPLATE_SIDE, similarity

NAMED_PROBLEMS = 5


@dataclass(frozen=True, slots=True)
class Crop:
    name: str
    """How a message points the user to it."""
    source: Path | bytes
    landmarks: np.ndarray | None = field(default=None, compare=False)
    """For a loose crop, which has yet to be aligned."""
    was_there: bool = field(default=False, compare=False)
    """Its file has been read before. If that is gone now, `read` raises `StorageUnavailable`."""

    def read(self, side: int = TEMPLATE_SIDE) -> np.ndarray:
        """RGB pixels: at the stored size, or aligned at `side` by the landmarks."""
        try:
            image = decode_image(
                read_image_file(self.source, was_there=self.was_there)
                if isinstance(self.source, Path)
                else self.source
            )
        except CorruptImage as error:
            raise InputError(f"{self.name}: {error}") from error
        if self.landmarks is None:
            return image
        # Plainly bilinear, however large the face, because the published figures are.
        return cv2.warpAffine(image, similarity(self.landmarks, side), (side, side))


@dataclass(frozen=True)
class ImageList:
    """The distinct images of a list file. There can be millions, so a `Crop` is made when it is needed."""

    file: Path
    names: Sequence[str]
    """As listed. A .bin has none."""
    crop: Callable[[int], Crop]
    size: int
    mentions: Sequence[int] | np.ndarray = ()
    """Where there are no names: which image stands at each place in the file."""

    def __len__(self) -> int:
        return self.size

    @classmethod
    def below(
        cls, folder: Path | None, file: Path, names: Sequence[str], landmarks: np.ndarray | None = None
    ) -> Self:
        find = finder(folder or file.parent, names, or_records=folder is not None)

        def crop(at: int) -> Crop:
            found = find(names[at])
            return found if landmarks is None else replace(found, landmarks=landmarks[at])

        return cls(file, names, crop, len(names))


def finder(folder: Path, names: Sequence[str], *, or_records: bool) -> Callable[[str], Crop]:
    """A function from one of `names` to its file, or else to its record where `folder` is a data set."""
    in_records = or_records and holds_records(folder)

    @cache
    def records() -> dict[str, NamedImage]:
        wanted = set(map(plain_path, names))
        stems = {stem(name): name for name in sorted(wanted)}
        found = {}
        for image in named_images(folder):
            if image.name in wanted:
                found[image.name] = image
            elif name := stems.get(stem(image.name)):
                found.setdefault(name, image)
        return found

    def find(name: str) -> Crop:
        path = locate(folder / name)
        if not in_records or os.path.exists(path) or not (record := records().get(plain_path(name))):  # noqa: PTH110
            return Crop(str(path), path)
        try:
            return Crop(str(path), record.read())
        except CorruptImage as error:
            raise InputError(f"{folder}, {name}: {error}. Copy the set again.") from error

    return find


def locate(path: Path) -> Path:
    """Aligned copies of a benchmark's images go round as both JPEG and PNG, whichever its lists name.

    Files and lists that passed through macOS can also differ in how they store accents.
    """
    bare = os.fspath(path).rpartition(".")[0] if is_photo_name(path.name) else path
    names = os.fspath(path), f"{bare}.png", f"{bare}.jpg"
    respelled = (unicodedata.normalize(form, name) for name in names for form in ("NFC", "NFD"))
    return Path(next(filter(os.path.exists, itertools.chain(names, respelled)), path))


def check_crops(crops: Sequence[Crop], owner: Path, remedy: str) -> None:
    """Decode every crop first, which costs little beside a network and finds the corrupt ones early."""
    problems = []
    with progress("Checking images", len(crops)) as advance:
        for crop in crops:
            try:
                crop.read()
            except InputError as error:
                problems.append(str(error))
            advance(1)
    fail_on(problems, len(crops), owner, f"cannot be read. {remedy}")


def fail_on(problems: Sequence[str], total: int, owner: Path, what: str) -> None:
    if problems:
        more = [f"and {len(problems) - NAMED_PROBLEMS:,} more"] if len(problems) > NAMED_PROBLEMS else []
        lines = [f"{owner}: {len(problems):,} of {total:,} images {what}", *problems[:NAMED_PROBLEMS], *more]
        raise InputError("\n  ".join(lines))
