"""A pass over an `ImageSet`: in blocks across ranks, with progress, and resumed from svface's cache."""

import shutil
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np

from .. import __version__
from ..data.formats.index import short_hash
from ..data.photos.image_set import MISSING, ImageSet
from ..data.photos.images import CorruptImage
from ..runtime.blocks import Work, cached, even_blocks, one_by_one, run_blocks
from ..runtime.expiry import expire_embeddings
from ..runtime.hardware.machine import cache_folder
from ..runtime.job import Job

T = TypeVar("T")

CACHE = "embeddings-v1"
USUAL_BATCH = 128  # blocks are multiples of it, so that a GPU sees one shape
LONG_WORK = 512  # images. Fewer are not worth resuming


def blocks_of(images: ImageSet) -> list[range]:
    return even_blocks(len(images), USUAL_BATCH, multiple=USUAL_BATCH)


def run_pass(
    images: ImageSet,
    job: Job,
    title: str,
    work: Work[range, np.ndarray],
    cache: Path | None = None,
    *,
    show: bool = True,
) -> Generator[tuple[range, np.ndarray], None, None]:
    """Yield each block with its result on every rank. One in `cache` is reused if no image has changed."""
    return run_blocks(job, title, blocks_of(images), cached(work, cache, images.fingerprint), show=show)


def lasting_cache(key: object, parent: str = "") -> Path | None:
    """Return the cache's folder for the results that `key` determines, if any, and remove expired ones."""
    expire_embeddings()
    return None if key is None else cache_folder() / CACHE / parent / _name((key, __version__))


@contextmanager
def cache_until_done(
    images: ImageSet,
    command: str,
    key: Callable[[], object],
    *,
    gallery: Path | None = None,
    however_short: bool = False,
) -> Iterator[Path | None]:
    """Yield a folder from which long work resumes, unless `key` gives None.

    Success removes all that this command has cached for these images and this gallery, under any key.
    """
    parent = f"{_name(gallery and gallery.resolve())}-{_name((command, images.path.absolute()))}"
    yield lasting_cache(key(), parent) if however_short or len(images) >= LONG_WORK else None
    discard(cache_folder() / CACHE / parent)


def discard_work_on(gallery: Path) -> None:
    """Remove the names and embeddings that unfinished commands have cached for a gallery."""
    for folder in list((cache_folder() / CACHE).glob(f"{_name(gallery.resolve())}-*")):
        discard(folder)


def _name(key: object) -> str:
    return short_hash(ascii(key).encode())


def discard(cache: Path | None) -> None:
    if cache:
        shutil.rmtree(cache, ignore_errors=True)


def missing_images(images: ImageSet, job: Job) -> list[int]:
    """Return the positions of the images that do not exist."""
    unchecked = images.unchecked()
    return _collect(images, job, "Finding images", lambda at: [at] * (unchecked.stamp(at) == MISSING))


def require_readable(images: ImageSet, job: Job, remedy: str) -> None:
    """Refuse a set with corrupt images early, by decoding all, which costs little beside a network."""

    def problem(at: int) -> list[str]:
        try:
            images.pixels(at)
        except CorruptImage as cause:
            return [f"{images.describe(at)}: {cause}"]
        return []

    images.refuse(_collect(images, job, "Checking images", problem), f"cannot be read. {remedy}")


def _collect(images: ImageSet, job: Job, title: str, find: Callable[[int], list[T]]) -> list[T]:
    """Return what `find` gives for all positions together, on every rank."""

    def search(block: range) -> list[T]:
        return [each for at in block for each in find(at)]

    blocks = run_blocks(job, title, blocks_of(images), one_by_one(search))
    return [each for _, some in blocks for each in some]
