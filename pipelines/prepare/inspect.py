"""Checking every record of a set."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..data.photos.images import decode_image
from ..data.photos.reading import Reading
from .scan import Scan

MAX_PROBLEMS = 1000


@dataclass(frozen=True)
class Inspection:
    images: int
    """Usable images."""
    identities: int
    """Identities with at least one usable image."""
    broken: int
    """Corrupt records, which training would replace."""
    problems: list[str]
    """The place and cause of each problem. Past `MAX_PROBLEMS`, one last entry counts the rest."""
    sizes: dict[str, int]
    """Usable images by size, such as "112x112" (width first), the commonest first."""
    images_per_identity: dict[str, int]
    """The fewest, the median and the most."""


def inspect_data(path: Path, reading: Reading | None = None) -> Inspection:
    """Decode every image of a set."""
    scan = Scan(path, replace(reading or Reading(), allow_dead_links=True), "Checking")
    counts, sizes, corrupt, broken = Counter[str | int](), Counter[str](), list[str](), 0
    for result in scan.results(_size):
        if not isinstance(result, str):
            counts[result[0]] += 1
            sizes[result[1]] += 1
        elif (broken := broken + 1) <= MAX_PROBLEMS:
            corrupt.append(result)
    problems = [*scan.notes(), *corrupt]
    if (more := len(problems) + broken - len(corrupt) - MAX_PROBLEMS) > 0:
        problems[MAX_PROBLEMS:] = [f"and {more:,} more"]
    spread = np.quantile(list(counts.values()) or [0], (0, 0.5, 1), method="lower").tolist()
    return Inspection(
        images=sizes.total(),
        identities=len(counts),
        broken=broken,
        problems=problems,
        sizes=dict(sizes.most_common()),
        images_per_identity=dict(zip(("fewest", "median", "most"), spread, strict=True)),
    )


def _size(encoded: bytes) -> str:
    height, width, _ = decode_image(encoded).shape
    return f"{width}x{height}"
