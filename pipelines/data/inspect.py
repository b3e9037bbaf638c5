"""Checking every record of a set."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..runtime.progress import progress
from .dataset import Dataset, Record
from .formats.interface import Reading
from .photos.images import CorruptImage, decode_image

MAX_PROBLEMS = 1000
RECORDS_PER_TASK = 128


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


def inspect_data(path: Path, person_depth: int = 1) -> Inspection:
    """Decode every image of a data set."""
    reading = Reading(person_depth, allow_dead_links=True)
    dataset = Dataset([path], (), reading)
    (source,) = dataset.sources
    problems = [f"{source.path}: {note}" for note in source.notes()]
    problem_count = len(problems)
    counts, sizes = np.zeros(dataset.num_classes, np.int64), Counter[str]()

    def check(start: int) -> list[tuple[Record, str | CorruptImage]]:
        records = dataset.records(np.arange(start, min(start + RECORDS_PER_TASK, len(dataset))))
        return reading.patience.outlast(lambda: [(record, _size_or_cause(record)) for record in records])

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
    try:
        with progress(f"Checking {path}", len(dataset)) as advance:
            for results in pool.map(check, range(0, len(dataset), RECORDS_PER_TASK)):
                for record, result in results:
                    if isinstance(result, str):
                        counts[record.label] += 1
                        sizes[result] += 1
                    elif (problem_count := problem_count + 1) <= MAX_PROBLEMS:
                        problems.append(record.explain(result))
                advance(len(results))
    finally:
        pool.shutdown(cancel_futures=True)

    if problem_count > MAX_PROBLEMS:
        problems[MAX_PROBLEMS:] = [f"and {problem_count - MAX_PROBLEMS:,} more"]
    counts = counts[counts > 0]
    spread = np.quantile(counts, (0, 0.5, 1), method="lower").tolist() if len(counts) else [0, 0, 0]
    return Inspection(
        images=sizes.total(),
        identities=len(counts),
        broken=len(dataset) - sizes.total(),
        problems=problems,
        sizes=dict(sizes.most_common()),
        images_per_identity=dict(zip(("fewest", "median", "most"), spread, strict=True)),
    )


def _size_or_cause(record: Record) -> str | CorruptImage:
    try:
        height, width, _ = decode_image(record.read()).shape
    except CorruptImage as cause:
        return cause
    return f"{width}x{height}"
