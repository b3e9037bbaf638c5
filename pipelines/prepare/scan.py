"""A pass over every image of some sets, also of those that can only be read from start to end."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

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
from ..inference.passes import cache_until_done
from ..runtime.blocks import cached, one_by_one, ranges, run_blocks, stop_if_asked
from ..runtime.job import Job
from ..runtime.threads import in_order
from .several_sets import readings_of

T = TypeVar("T")

FILES_PER_TASK, SIZES_PER_TASK, IMAGES_PER_BLOCK = 8, 64, 1024
LARGEST_KEPT = 32 << 10  # bytes. A larger file is read again, so that a block stays small

Decoded = tuple[int, list[int], bytes]
"""An image's position, its height and width or zeros if it is corrupt, and its file if that is at hand."""


class Usable(NamedTuple):
    """An image that decodes."""

    person: str | int
    """A name, or the label of a shard that has only numbers."""
    size: str
    """Such as "112x112", the width first."""
    file: bytes
    """As JPEG or PNG, if it was asked for."""
    name: str


class Scan:
    """A pass over one set. Shards are streamed, and anything else is opened by `open_images`."""

    def __init__(self, path: Path, reading: Reading, job: Job, with_files: bool) -> None:
        self.path, self._job, self._with_files = path, job, with_files
        self._title = f"{'Packing' if with_files else 'Checking'} {path}"
        has_options = reading.images or (reading.person_depth or 1) > 1  # `open_images` refuses them
        shards = None if has_options else reading.patience.retry_on_outage(partial(shards_at, path))
        self.stream = Stream(shards, self._title, reading.patience) if shards else None
        self.cache: Path | None = None
        self.images, self.sources = None, list[Path | None](shards.files if shards else [reading.images])
        if not shards:
            images = open_images(path, reading, people=True, quiet=True)
            is_in_order = isinstance(images.store, Records)  # as sources.csv has it
            self.images = images if is_in_order else images.take(images.labels.argsort(kind="stable"))
            self.sources += images.sources()

    def decoded(self) -> Iterator[Decoded]:
        """Decode the `images` across the ranks, which all call it, except for the blocks in `cache`."""
        images, files = self.images, dict[int, bytes]()
        assert images

        def size(at: int) -> tuple[int, ...]:
            try:
                if len(file := images.read(at)) <= LARGEST_KEPT and self._with_files and self._job.is_main:
                    files[at] = file
                return decode_image(file).shape[:2]
            except CorruptImage:
                return 0, 0

        def sizes(block: range) -> np.ndarray:
            return np.array(list(in_order(size, block, DECODERS, SIZES_PER_TASK)), np.uint32)

        work = cached(one_by_one(sizes), self.cache, images.fingerprint)
        for block, rows in run_blocks(self._job, self._title, ranges(len(images), IMAGES_PER_BLOCK), work):
            yield from ((at, row, files.pop(at, b"")) for at, row in zip(block, rows.tolist(), strict=True))

    def results(self) -> Iterator[Usable | str]:
        """Yield each usable image, and for any other its place and the cause. Rank 0 calls it."""
        for result in self._of_stream(self.stream) if self.stream else self._of_images():
            stop_if_asked(self._job)
            yield result

    def notes(self) -> list[str]:
        """Return the problems that belong to no single image. They are complete after the pass."""
        if stream := self.stream:
            return [f"{stream.shards.path}: {note}" for note in (*stream.shards.notes, *stream.notes())]
        assert self.images
        return [f"{self.images.path}: {note}" for note in self.images.notes]

    def _of_stream(self, stream: Stream) -> Iterator[Usable | str]:
        def attempt(sample: ShardSample, number: int) -> Usable | str:
            try:
                sample.fault.raise_if_any()
                person = plain_name(sample.label or "") if stream.labels.are_names else number
                size, name = _size_of(sample.image), f"{stream.shards.files[sample.shard].name}/{sample.name}"
                return Usable(person, size, as_jpeg_or_png(sample.image) if self._with_files else b"", name)
            except CorruptImage as cause:
                return f"{stream.describe(sample)}: {cause}"

        return stream.decoded(attempt)

    def _of_images(self) -> Iterator[Usable | str]:
        images = self.images
        assert images

        def attempt(decoded: Decoded) -> Usable | str:
            at, (height, width), encoded = decoded
            try:
                encoded = encoded or (images.read(at) if self._with_files or not width else b"")
                size = f"{width}x{height}" if width else _size_of(encoded)  # or the cause, if it is corrupt
                file = as_jpeg_or_png(encoded) if self._with_files else b""
                return Usable(images.people[images.labels[at]], size, file, images.name(at))
            except CorruptImage as cause:
                return f"{images.describe(at)}: {cause}"

        return in_order(attempt, self.decoded(), DECODERS, FILES_PER_TASK)


def scan_sets(
    paths: Sequence[Path], reading: Reading, job: Job, use: Callable[[list[Scan]], T], *, with_files: bool
) -> T:
    """Call `use` on rank 0, which takes the `results` of each set in turn, and return its value on all ranks.

    Decoding resumes from svface's cache until that has succeeded.
    """
    with ExitStack() as caches, job.failing_together():
        scans = [
            Scan(*each, job, with_files) for each in zip(paths, readings_of(paths, reading), strict=True)
        ]
        job.agreed(lambda: [len(scan.images or ()) for scan in scans], paths[0])
        for scan in scans:
            if scan.images:
                scan.cache = caches.enter_context(cache_until_done(scan.images, "check", lambda: "sizes"))
                if not job.is_main:
                    deque(scan.decoded(), maxlen=0)
        value = [use(scans)] if job.is_main else []
        return job.on_main(value.pop)


def as_jpeg_or_png(encoded: bytes) -> bytes:
    """Return a JPEG or PNG as it is and anything else as PNG, which every reader of RecordIO takes."""
    check_header(encoded)
    if encoded.startswith(JPEG_OR_PNG):
        return encoded
    return cv2.imencode(".png", decode_image(encoded)[..., ::-1])[1].tobytes()


def _size_of(encoded: bytes) -> str:
    height, width, _ = decode_image(encoded).shape
    return f"{width}x{height}"
