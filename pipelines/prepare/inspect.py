"""Checking every record of some sets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ..data.photos.reading import Reading
from ..runtime.job import Job
from .scan import Scan, scan_sets
from .several_sets import JointNames

MAX_PROBLEMS = 1000


@dataclass(frozen=True)
class Inspection:
    """The result of `svface inspect`."""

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
    sets: dict[str, int]
    """Usable images by their set."""


def inspect_data(
    data: Path | Sequence[Path], reading: Reading | None = None, job: Job | None = None
) -> Inspection:
    """Decode every image of one set or several. Their people count apart, unless `same_names` joins them."""
    paths, job = [data] if isinstance(data, Path) else data, job or Job.without_torch()
    reading = replace(reading or Reading(), allow_dead_links=True)
    sum_up = partial(_sum_up, same_names=reading.same_names or "separate")
    return scan_sets(paths, reading, job, sum_up, with_files=False)


def _sum_up(scans: list[Scan], same_names: str) -> Inspection:
    counts, sizes, corrupt, broken = Counter[str](), Counter[str](), list[str](), 0
    names, sets = JointNames([scan.path for scan in scans], None), dict[str, int]()
    for number, scan in enumerate(scans):
        own = Counter[str | int]()
        for image in scan.results():
            if not isinstance(image, str):
                own[image.person] += 1
                sizes[image.size] += 1
            elif (broken := broken + 1) <= MAX_PROBLEMS:
                corrupt.append(image)
        for person, count in own.items():
            counts[names.person(number, str(person), same_names)] += count
        sets[str(scan.path)] = own.total()
    problems = [*(note for scan in scans for note in scan.notes()), *corrupt]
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
        sets=sets,
    )
