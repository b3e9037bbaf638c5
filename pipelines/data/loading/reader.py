"""The part of the loader that works sample by sample: planning, reading, and replacing corrupt records.

It imports no torch, so that a process of its own starts quickly (`reader_process.py`).
"""

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from ...runtime.errors import InputError
from ...runtime.outages import StorageUnavailable
from ..dataset import Dataset, Record
from ..formats.interface import READ_THREADS
from ..photos.images import JPEG_OR_PNG, CorruptImage, check_header, decode_image, needs_pillow
from .augment import Draws, Transform, draw, render
from .order import replacements, sample_indices, shared_indices

PLANNED_AT_ONCE = 4096
READS_PER_TASK = 16
REPLACEMENT_TRIES = 1000


class Form(Enum):
    """How a batch's images are delivered."""

    FILES = auto()
    """As they are stored, wherever DALI can parse that."""
    BITMAPS = auto()
    """Decoded by OpenCV and stored as BMP, for DALI to augment."""
    PIXELS = auto()
    """Decoded and augmented by OpenCV."""


class BatchPlan(NamedTuple):
    """What a rank's batches hold. Batch `n` has the `size` samples from position `first + n * stride` on."""

    dataset: Dataset
    transform: Transform
    seed: int
    first: int
    stride: int
    size: int
    threads: int
    """For decoding."""
    shares: Sequence[float] = ()
    """Each set's share of the samples. Without them, all images are shown equally often."""

    def indices(self, positions: np.ndarray) -> np.ndarray:
        """Return the image that is shown at each position."""
        if self.shares:
            return shared_indices(
                self.seed, positions, [each.size for each in self.dataset.sets], self.shares
            )
        return sample_indices(self.seed, positions, len(self.dataset))


class Files(NamedTuple):
    """Image files end to end, so that they cross to another process as one buffer."""

    data: np.ndarray
    edges: np.ndarray
    sizes: set[tuple[int, int]]
    """Every height and width among them."""

    @classmethod
    def joined(cls, files: Sequence[bytes], sizes: set[tuple[int, int]]) -> "Files":
        edges = np.cumsum([0, *map(len, files)])
        return cls(np.frombuffer(bytearray().join(files), np.uint8), edges, sizes)

    def each(self) -> list[bytes]:
        return [self.data[start:stop].tobytes() for start, stop in itertools.pairwise(self.edges)]


class Prepared(NamedTuple):
    """A batch as the reader delivers it to a decoder."""

    images: Files | np.ndarray
    draws: Draws
    labels: np.ndarray
    replaced: list[str]
    indices: np.ndarray


class _Sample(NamedTuple):
    position: int
    image: int
    """Its index in the data set."""
    record: Record
    file: bytes
    size: tuple[int, int]
    replaced: str | None = None


class Reader:
    """Reads a plan's batches ahead in many threads, up to batch `end`."""

    def __init__(self, plan: BatchPlan, end: float = math.inf) -> None:
        self._plan, self._end = plan, end
        self._read_pool = ThreadPoolExecutor(READ_THREADS, "svface-read")
        self._decode_pool = ThreadPoolExecutor(plan.threads, "svface-decode")
        # Enough batches under way to keep every decoding and every reading thread busy.
        self._depth = max(plan.threads + 1, READ_THREADS // math.ceil(plan.size / READS_PER_TASK))
        self._pending: dict[tuple[int, Form], Future[Prepared]] = {}
        self._planned_block = lru_cache(2)(self._plan_block)

    def get(self, number: int, form: Form, then: Form) -> Prepared:
        """Return a batch, and begin those after it in the form `then`. Ask again after an outage."""
        wanted = self._pending.pop((number, form), None)
        is_early, wanted = wanted is not None, wanted or self._start(number, form)
        following = [
            (later, then) for later in range(number + 1, number + 1 + self._depth) if later < self._end
        ]
        self._pending = {key: self._pending.get(key) or self._start(*key) for key in following}
        if is_early and isinstance(wanted.exception(), StorageUnavailable):  # that was a while ago
            wanted = self._start(number, form)
        return wanted.result()

    def close(self) -> None:
        self._read_pool.shutdown(wait=False, cancel_futures=True)
        self._decode_pool.shutdown(cancel_futures=True)
        self._read_pool.shutdown()
        self._pending = {}

    def _start(self, number: int, form: Form) -> Future[Prepared]:
        size = self._plan.size
        count = max(1, PLANNED_AT_ONCE // size)
        positions, indices, draws = self._planned_block(number - number % count, count)
        rows = slice(number % count * size, (number % count + 1) * size)
        records = self._plan.dataset.records(indices[rows])
        places = list(zip(positions[rows].tolist(), indices[rows].tolist(), records, strict=True))
        tasks = (places[at : at + READS_PER_TASK] for at in range(0, size, READS_PER_TASK))
        reads = [self._read_pool.submit(self._read, task) for task in tasks]
        return self._decode_pool.submit(self._assemble, reads, draws.rows(rows), form)

    def _plan_block(self, number: int, count: int) -> tuple[np.ndarray, np.ndarray, Draws]:
        """Return the positions, images and draws of `count` batches at once, which saves NumPy calls."""
        plan = self._plan
        starts = plan.first + plan.stride * np.arange(number, number + count)
        positions = (starts[:, None] + np.arange(plan.size)).ravel()
        return positions, plan.indices(positions), draw(plan.transform, plan.seed, positions)

    def _read(self, places: list[tuple[int, int, Record]]) -> list[_Sample]:
        samples = []
        for position, index, record in places:
            try:
                file = record.read()
                samples.append(_Sample(position, index, record, file, check_header(file)))
            except CorruptImage as cause:
                samples.append(self._replace(position, index, record, cause))
        return samples

    def _assemble(self, reads: list[Future[list[_Sample]]], draws: Draws, form: Form) -> Prepared:
        samples = [sample for read in reads for sample in read.result()]
        images: Files | np.ndarray
        if form is Form.PIXELS:
            # `_decoded` puts replacements into `samples` as it goes.
            images = render(
                (self._decoded(samples, row) for row in range(len(samples))), draws, self._plan.transform
            )
        else:
            files = [self._for_dali(samples, row, form) for row in range(len(samples))]
            images = Files.joined(files, {sample.size for sample in samples})
        labels = np.array([sample.record.label for sample in samples], np.int64)
        replaced = [sample.replaced for sample in samples if sample.replaced]
        return Prepared(images, draws, labels, replaced, np.array([sample.image for sample in samples]))

    def _for_dali(self, samples: list[_Sample], row: int, form: Form) -> bytes:
        if (
            form is Form.FILES
            and samples[row].file.startswith(JPEG_OR_PNG)
            and _dali_parses(samples[row].file)
        ):
            return samples[row].file
        image = self._decoded(samples, row)  # DALI takes some corrupt BMP and TIFF files that OpenCV refuses
        file = samples[row].file
        if form is Form.FILES and not needs_pillow(file) and _dali_parses(file):
            return file
        samples[row] = samples[row]._replace(size=image.shape[:2])
        return cv2.imencode(".bmp", image[..., ::-1])[1].tobytes()

    def _decoded(self, samples: list[_Sample], row: int) -> np.ndarray:
        """Return a sample's pixels. One that is corrupt past its header is first replaced in `samples`."""
        try:
            return decode_image(samples[row].file)
        except CorruptImage as cause:
            samples[row] = self._replace(*samples[row][:3], cause)
        return decode_image(samples[row].file)

    def _replace(self, position: int, index: int, corrupt: Record, cause: CorruptImage) -> _Sample:
        dataset, replaced = self._plan.dataset, corrupt.explain(cause)
        if corrupt.source.is_staged:
            with suppress(CorruptImage, StorageUnavailable):  # it may be corrupt only in the copy
                original = corrupt._replace(source=corrupt.source.unstaged())
                return _valid_sample(position, index, original, None)
        candidates = replacements(self._plan.seed, position, len(dataset), REPLACEMENT_TRIES)
        for candidate in candidates.tolist():
            with suppress(CorruptImage):
                return _valid_sample(position, candidate, dataset.record(candidate), replaced)
        raise InputError(
            f"{replaced}; and none of the {len(candidates):,} records tried in its place is valid. "
            "Run `svface inspect` on the data, and fetch or pack it again."
        )


def _valid_sample(position: int, index: int, record: Record, replaced: str | None) -> _Sample:
    decode_image(file := record.read())
    return _Sample(position, index, record, file, check_header(file), replaced)


def _dali_parses(file: bytes) -> bool:
    """Return whether DALI can parse a file. If that fails in a pipeline, DALI 2.4 can crash the process."""
    from nvidia import nvimgcodec

    try:
        return bool(nvimgcodec.CodeStream(file).height)
    except RuntimeError:
        return False
