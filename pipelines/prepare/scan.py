"""One pass over every image of a set, also of one that can only be read from start to end."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..data.formats.samples import ShardSample
from ..data.formats.sources import shards_at
from ..data.formats.stream import Stream
from ..data.open_images import open_images
from ..data.photos.image_set import ImageSet
from ..data.photos.images import DECODERS, CorruptImage
from ..data.photos.names import plain_name
from ..data.photos.reading import Reading
from ..data.record_images import Records
from ..runtime.blocks import ranges
from ..runtime.progress import progress
from ..runtime.threads import in_order

R = TypeVar("R")

IMAGES_PER_TASK = 8

Person = str | int
"""A name, or the label of a shard that has only numbers."""


class Scan:
    """A pass over a set. Shards are streamed, and anything else is opened by `open_images`."""

    def __init__(self, path: Path, reading: Reading, title: str, *, as_names: bool = False) -> None:
        has_options = (
            reading.images or (reading.person_depth or 1) > 1
        )  # which `open_images` refuses for shards
        shards = None if has_options else reading.patience.retry_on_outage(partial(shards_at, path))
        self._title = f"{title} {path}"
        self._source = (
            Stream(shards, self._title, reading.patience, as_names)
            if shards
            else open_images(path, reading, people=True, quiet=True)
        )
        source = self._source
        self.sources = (
            source.shards.files if isinstance(source, Stream) else [reading.images, *source.sources()]
        )

    def results(self, work: Callable[[bytes], R]) -> Iterator[tuple[Person, R] | str]:
        """Yield each image's person and what `work` makes of its file, or else its place and the cause."""
        source = self._source
        return (
            _of_stream(source, work) if isinstance(source, Stream) else _of_images(source, work, self._title)
        )

    def notes(self) -> list[str]:
        """Return the problems that belong to no single image. They are complete after the pass."""
        source = self._source
        if isinstance(source, Stream):
            return [f"{source.shards.path}: {note}" for note in (*source.shards.notes, *source.notes())]
        return [f"{source.path}: {note}" for note in source.notes]


def _of_stream(stream: Stream, work: Callable[[bytes], R]) -> Iterator[tuple[Person, R] | str]:
    def attempt(sample: ShardSample, number: int) -> tuple[Person, R] | str:
        try:
            sample.fault.raise_if_any()
            return plain_name(sample.label or "") if stream.labels.are_names else number, work(sample.image)
        except CorruptImage as cause:
            return f"{stream.describe(sample)}: {cause}"

    return stream.decoded(attempt)


def _of_images(images: ImageSet, work: Callable[[bytes], R], title: str) -> Iterator[tuple[Person, R] | str]:
    def attempt(at: int) -> tuple[Person, R] | str:
        try:
            result = work(images.read(at))
            return images.people[images.labels[at]], result
        except CorruptImage as cause:
            return f"{images.describe(at)}: {cause}"

    if not isinstance(images.store, Records):  # those keep their order, as sources.csv has it
        images = images.take(images.labels.argsort(kind="stable"))
    with progress(title, len(images)) as advance:
        for some in in_order(
            lambda task: list(map(attempt, task)), ranges(len(images), IMAGES_PER_TASK), DECODERS
        ):
            yield from some
            advance(len(some))
