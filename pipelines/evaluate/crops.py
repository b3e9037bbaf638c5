"""Aligned face crops, kept encoded until they are needed."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from ..data.images import BrokenImage, decode_image, is_photo_name, read_image_file
from ..data.template import TEMPLATE_SIDE, similarity
from ..runtime.errors import InputError
from ..runtime.progress import progress

NAMED_PROBLEMS = 5


@dataclass(frozen=True, slots=True)
class Crop:
    name: str
    """How a message points the user to it."""
    source: Path | bytes
    landmarks: np.ndarray | None = field(default=None, compare=False)
    """For a loose crop, which has yet to be aligned."""

    def read(self, side: int = TEMPLATE_SIDE) -> np.ndarray:
        """RGB pixels: at the stored size, or aligned at `side` by the landmarks."""
        try:
            image = decode_image(
                read_image_file(self.source) if isinstance(self.source, Path) else self.source
            )
        except BrokenImage as error:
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
        def crop(at: int) -> Crop:
            path = locate((folder or file.parent) / names[at])
            return Crop(str(path), path, None if landmarks is None else landmarks[at])

        return cls(file, names, crop, len(names))


def locate(path: Path) -> Path:
    """Aligned copies of a benchmark's images go round as both JPEG and PNG, whichever its lists name."""
    stem = os.fspath(path).rpartition(".")[0] if is_photo_name(path.name) else path
    return next((Path(each) for each in (path, f"{stem}.png", f"{stem}.jpg") if os.path.exists(each)), path)  # noqa: PTH110


def check_crops(crops: Sequence[Crop], owner: Path, remedy: str) -> None:
    """Decode every crop. That costs little beside a network, and finds all damage before the long part."""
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
