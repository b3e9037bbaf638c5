"""Running a detector over photo files, in batches and threads, in their order and in bounded memory."""

import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from ..data.photos.images import CorruptImage, decode_image, read_image_file
from ..runtime.hardware.device import AnyDevice, cpu_threads
from ..runtime.threads import batched, decoding_threads, in_order
from .detector import Detector
from .faces import Faces

T = TypeVar("T")
R = TypeVar("R")

PHOTOS_PER_BATCH, PIXELS_PER_BATCH = 16, 16_000_000

PhotoFile = Path | bytes | Callable[[], bytes]
"""A path, or a function that reads the encoded image."""


def working_threads(device: AnyDevice) -> int:
    return max(cpu_threads(), decoding_threads(None, device.type))


def in_batches(
    work: Callable[[list[T]], Iterable[R]], items: Iterable[T], threads: int
) -> Generator[R, None, None]:
    """Yield one result per item. Each thread takes whole batches, so OpenCV's threads are turned off."""
    before = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        batches = in_order(lambda batch: list(work(batch)), batched(items, PHOTOS_PER_BATCH), threads)
        with varying_shapes(), closing(batches):
            yield from itertools.chain.from_iterable(batches)
    finally:
        cv2.setNumThreads(before)


@contextmanager
def varying_shapes() -> Iterator[None]:
    """Turn off cuDNN's benchmark mode, which would time its algorithms again for each size of photo."""
    if not (torch := sys.modules.get("torch")):
        yield
        return
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def read_photo(file: PhotoFile) -> np.ndarray | CorruptImage:
    """Return a file's pixels, or why it is corrupt. A storage outage raises `StorageUnavailable`."""
    try:
        return decode_image(file() if callable(file) else read_image_file(file))
    except CorruptImage as cause:
        return cause


def each_photo(
    work: Callable[[list[np.ndarray]], Iterable[R]], files: Iterable[PhotoFile]
) -> Iterator[R | CorruptImage]:
    """Yield the result of `work` for each file's pixels, or why the file cannot be read."""
    photos = map(read_photo, files)
    while batch := list(_next_batch(photos)):
        results = iter(work([photo for photo in batch if isinstance(photo, np.ndarray)]))
        yield from (photo if isinstance(photo, CorruptImage) else next(results) for photo in batch)


def faces_in(detector: Detector, paths: Iterable[Path], threads: int) -> Iterator[Faces | CorruptImage]:
    return in_batches(partial(each_photo, detector.detect), paths, threads)


def _next_batch(photos: Iterator[np.ndarray | CorruptImage]) -> Iterator[np.ndarray | CorruptImage]:
    pixels = 0
    for photo in photos:
        yield photo
        pixels += 0 if isinstance(photo, CorruptImage) else photo.shape[0] * photo.shape[1]
        if pixels >= PIXELS_PER_BATCH:
            return
