"""Checking every record of a set."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ..data.dataset import Dataset, Record
from ..data.formats.interface import Reading
from ..data.formats.samples import Sample
from ..data.formats.sources import shards_at
from ..data.formats.stream import Stream, needs_streaming
from ..data.photos.images import DECODERS, CorruptImage, decode_image
from ..runtime.progress import progress
from ..runtime.threads import batched, in_order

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


Checked = tuple[int, str] | str
"""A usable image's label and size, or the place and cause of a problem."""


def inspect_data(path: Path, person_depth: int = 1) -> Inspection:
    """Decode every image of a data set."""
    reading = Reading(person_depth, allow_dead_links=True)
    retry_on_outage = reading.patience.retry_on_outage
    if (shards := retry_on_outage(partial(shards_at, path))) and retry_on_outage(
        partial(needs_streaming, shards)
    ):
        stream = Stream(shards, f"Checking {path}", reading.patience)
        return _summary(path, _check_stream(stream), lambda: [*shards.notes, *stream.notes()])
    dataset = Dataset([path], (), reading)
    (source,) = dataset.sources
    return _summary(source.path, _check_records(dataset, reading), source.notes)


def _check_records(dataset: Dataset, reading: Reading) -> Iterator[Checked]:
    def check(record: Record) -> Checked:
        try:
            return record.label, _size(reading.patience.retry_on_outage(record.read))
        except CorruptImage as cause:
            return record.explain(cause)

    tasks = batched(dataset.each_record(range(len(dataset))), RECORDS_PER_TASK)
    with progress(f"Checking {dataset.paths[0]}", len(dataset)) as advance:
        for results in in_order(lambda task: list(map(check, task)), tasks, DECODERS):
            yield from results
            advance(len(results))


def _check_stream(stream: Stream) -> Iterator[Checked]:
    def check(sample: Sample, label: int) -> Checked:
        try:
            sample.fault.raise_if_any()
            return label, _size(sample.image)
        except CorruptImage as cause:
            return f"{stream.describe(sample)}: {cause}"

    return stream.decoded(check)


def _summary(path: Path, results: Iterable[Checked], notes: Callable[[], list[str]]) -> Inspection:
    counts, sizes, corrupt, broken = Counter[int](), Counter[str](), list[str](), 0
    for result in results:
        if not isinstance(result, str):
            counts[result[0]] += 1
            sizes[result[1]] += 1
        elif (broken := broken + 1) <= MAX_PROBLEMS:
            corrupt.append(result)
    problems = [*(f"{path}: {note}" for note in notes()), *corrupt]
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
