"""A pass over an `ImageSet`: in blocks across ranks, with progress, and resumed from svface's cache."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np

from .. import __version__
from ..data.formats.index import short_hash
from ..data.photos.image_set import MISSING, ImageSet
from ..data.photos.images import CorruptImage
from ..runtime.blocks import Work, cached, even_blocks, one_by_one, run_blocks
from ..runtime.expiry import expire_embeddings, remove_old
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
) -> Iterator[tuple[range, np.ndarray]]:
    """Yield each block with its result on every rank. One in `cache` is reused if no image has changed."""
    if cache:
        work = cached(work, lambda block: cache / f"{images.fingerprint(block)[:24]}.npy")
    return run_blocks(job, title, blocks_of(images), work, show=show)


def lasting_cache(key: object) -> Path:
    """Return the cache's folder for the results that `key` determines, and remove expired ones."""
    folder = cache_folder() / CACHE / short_hash(ascii((key, __version__)).encode())
    expire_embeddings()
    remove_old(folder.glob("*"))
    return folder


@contextmanager
def cache_until_done(images: ImageSet, key: Callable[[], object]) -> Iterator[Path | None]:
    """Yield a folder from which long work resumes. It is removed once that work has succeeded."""
    folder = lasting_cache((images.path.absolute(), key())) if len(images) >= LONG_WORK else None
    yield folder
    discard(folder)


def discard(cache: Path | None) -> None:
    if cache:
        shutil.rmtree(cache, ignore_errors=True)


def missing_images(images: ImageSet, job: Job) -> list[int]:
    """Return the positions of the images that do not exist."""
    unchecked = images.unchecked()
    return _collect(images, job, "Finding images", lambda at: [at] * (unchecked.stamp(at) == MISSING))


def require_readable(images: ImageSet, job: Job, remedy: str) -> None:
    """Decode every image first, which costs little beside a network and finds the corrupt ones early."""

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
