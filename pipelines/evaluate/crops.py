"""Aligned face crops, kept encoded until they are needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..data.images import BrokenImage, decode_image, read_image_file
from ..runtime.errors import InputError
from ..runtime.progress import progress

NAMED_PROBLEMS = 5


@dataclass(frozen=True, slots=True)
class Crop:
    name: str
    """How a message points the user to it."""
    source: Path | bytes

    def read(self) -> np.ndarray:
        """RGB pixels, at the stored size."""
        try:
            return decode_image(
                read_image_file(self.source) if isinstance(self.source, Path) else self.source
            )
        except BrokenImage as error:
            raise InputError(f"{self.name}: {error}") from error


def check_crops(crops: Sequence[Crop], owner: Path, remedy: str) -> None:
    """Decode every crop. That costs little beside a network, and finds all damage before the long part."""
    problems = []
    with progress("Checking images", len(crops)) as advance:
        for crop in crops:
            try:
                crop.read()
            except InputError as error:
                problems.append(f"\n  {error}")
            advance(1)
    if problems:
        more = f"\n  and {len(problems) - NAMED_PROBLEMS:,} more" if len(problems) > NAMED_PROBLEMS else ""
        raise InputError(
            f"{owner}: {len(problems):,} of {len(crops):,} images cannot be read. {remedy}"
            f"{''.join(problems[:NAMED_PROBLEMS])}{more}"
        )
