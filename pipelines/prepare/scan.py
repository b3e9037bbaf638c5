"""A pass over every image of some sets, also of those that can only be read from start to end."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ..data.formats.samples import ShardSample
from ..data.formats.sources import shards_at
from ..data.formats.stream import Stream
from ..data.open_images import open_images
from ..data.photos.images import DECODERS, JPEG_OR_PNG, CorruptImage, check_header, decode_image
from ..data.photos.names import plain_name
from ..data.photos.reading import Reading
from ..data.record_images import Records
from ..inference.passes import cache_until_done, run_pass
from ..runtime.blocks import one_by_one, stop_if_asked
from ..runtime.job import Job
from ..runtime.progress import progress
from ..runtime.threads import in_order
from .several_sets import readings_of

IMAGES_PER_TASK = 8


class Usable(NamedTuple):
    """An image that decodes."""

    person: str | int
    """A name, or the label of a shard that has only numbers."""
    size: str
    """Such as "112x112", the width first."""
    file: bytes
    """As JPEG or PNG, if it was asked for."""
    place: int | str
    """Its position in an `ImageSet`, or its name in a stream."""


class Scan:
    """A pass over one set. Shards are streamed, and anything else is opened by `open_images`."""

    def __init__(self, path: Path, reading: Reading, title: str, job: Job) -> None:
        self.path, self._title, self._job = path, f"{title} {path}", job
        has_options = (
            reading.images or (reading.person_depth or 1) > 1
        )  # `open_images` refuses those for shards
        shards = None if has_options else reading.patience.retry_on_outage(partial(shards_at, path))
        self.stream = Stream(shards, self._title, reading.patience) if shards else None
        self._sizes: np.ndarray | None = None
        self.images, self.sources = None, list[Path | None](shards.files if shards else [reading.images])
        if not shards:
            images = open_images(path, reading, people=True, quiet=True)
            is_in_order = isinstance(images.store, Records)  # as sources.csv has it
            self.images = images if is_in_order else images.take(images.labels.argsort(kind="stable"))
            self.sources += images.sources()

    def decode_all(self, cache_folder: Path | None) -> None:
        """Note the size of each of the `images`, or zeros if it does not decode. All ranks call it."""
        images = self.images
        assert images

        def size(at: int) -> tuple[int, ...]:
            try:
                return images.pixels(at).shape[:2]
            except CorruptImage:
                return 0, 0

        def sizes(block: range) -> np.ndarray:
            return np.array(list(in_order(size, block, DECODERS, IMAGES_PER_TASK)), np.uint32)

        blocks = run_pass(images, self._job, f"Checking {self.path}", one_by_one(sizes), cache_folder)
        self._sizes = np.concatenate([rows for _, rows in blocks])

    def results(self, *, with_files: bool) -> Iterator[Usable | str]:
        """Yield each usable image, and for any other its place and the cause. One rank calls it."""
        for result in (
            self._of_stream(self.stream, with_files) if self.stream else self._of_images(with_files)
        ):
            stop_if_asked(self._job)
            yield result

    def name(self, image: Usable) -> str:
        return self.images.name(int(image.place)) if self.images else str(image.place)

    def notes(self) -> list[str]:
        """Return the problems that belong to no single image. They are complete after the pass."""
        if stream := self.stream:
            return [f"{stream.shards.path}: {note}" for note in (*stream.shards.notes, *stream.notes())]
        assert self.images
        return [f"{self.images.path}: {note}" for note in self.images.notes]

    def _of_stream(self, stream: Stream, with_files: bool) -> Iterator[Usable | str]:
        def attempt(sample: ShardSample, number: int) -> Usable | str:
            try:
                sample.fault.raise_if_any()
                person = plain_name(sample.label or "") if stream.labels.are_names else number
                size, name = _size_of(sample.image), f"{stream.shards.files[sample.shard].name}/{sample.name}"
                return Usable(person, size, as_jpeg_or_png(sample.image) if with_files else b"", name)
            except CorruptImage as cause:
                return f"{stream.describe(sample)}: {cause}"

        return stream.decoded(attempt)

    def _of_images(self, with_files: bool) -> Iterator[Usable | str]:
        images = self.images
        assert images

        def attempt(at: int) -> Usable | str:
            height, width = (0, 0) if self._sizes is None else self._sizes[at].tolist()
            try:
                encoded = images.read(at) if with_files or not width else b""
                size = f"{width}x{height}" if width else _size_of(encoded)  # or the cause, if it is corrupt
                file = as_jpeg_or_png(encoded) if with_files else b""
                return Usable(images.people[images.labels[at]], size, file, at)
            except CorruptImage as cause:
                return f"{images.describe(at)}: {cause}"

        if not with_files:
            yield from map(attempt, range(len(images)))
            return
        with progress(self._title, len(images)) as advance:
            for result in in_order(attempt, range(len(images)), DECODERS, IMAGES_PER_TASK):
                advance(1)
                yield result


@contextmanager
def scanned(
    paths: Sequence[Path], reading: Reading, title: str, job: Job, *, decodes_first: bool = True
) -> Iterator[list[Scan]]:
    """Yield a `Scan` of each set, once the ranks have decoded the images of all but streams.

    That work is resumed from svface's cache until the block has succeeded. Without `decodes_first` it is
    left to `Scan.results`.
    """

    @cache
    def scans() -> list[Scan]:
        return [Scan(*each, title, job) for each in zip(paths, readings_of(paths, reading), strict=True)]

    job.agreed(lambda: [len(scan.images or ()) for scan in scans()], paths[0])
    with ExitStack() as caches:
        for scan in scans():
            if scan.images and decodes_first:
                scan.decode_all(caches.enter_context(cache_until_done(scan.images, "check", lambda: "sizes")))
        yield scans()


def as_jpeg_or_png(encoded: bytes) -> bytes:
    """Return a JPEG or PNG as it is and anything else as PNG, which every reader of RecordIO takes."""
    check_header(encoded)
    if encoded.startswith(JPEG_OR_PNG):
        return encoded
    return cv2.imencode(".png", decode_image(encoded)[..., ::-1])[1].tobytes()


def _size_of(encoded: bytes) -> str:
    height, width, _ = decode_image(encoded).shape
    return f"{width}x{height}"
