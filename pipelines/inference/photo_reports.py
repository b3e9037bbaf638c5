"""What `detect` and `identify` share: a line of JSON for every photo, across ranks and resumable."""

import itertools
import json
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..data.photos.image_set import ImageSet
from ..data.photos.images import is_photo_file
from ..runtime.blocks import Advance
from ..runtime.errors import InputError
from ..runtime.files import require_unused
from ..runtime.job import Job
from ..runtime.requeueing import is_submitted
from .passes import cache_until_done, discard, run_pass

Report = dict[str, Any]
"""A photo's `path` and `faces`, and the `error` if it cannot be read."""


def report_photos(
    images: ImageSet,
    job: Job,
    title: str,
    reports_on: Callable[[Iterator[int]], Generator[Report, None, None]],
    key: Callable[[], object],
    draw: Path | None,
    show: bool,
    gallery: Path | None = None,
) -> Generator[Report, None, None]:
    """Yield every photo's report in order, on every rank.

    Args:
        reports_on: yields the report on the photo at each position.
        key: gives all else that the reports depend on, or None if they must not be cached.
        draw: the folder that it draws in, which must be new unless the work is resumed.
        gallery: the gallery whose names the reports hold.
    """

    def work(blocks: Sequence[range], advance: Advance) -> Generator[np.ndarray, None, None]:
        with closing(reports_on(itertools.chain.from_iterable(blocks))) as reports:
            for block in blocks:
                lines = bytearray()
                for report in itertools.islice(reports, len(block)):
                    lines += f"{json.dumps(report)}\n".encode()
                    advance(1)
                yield np.frombuffer(lines, np.uint8)

    def whole_key() -> object:
        return (own := key()) and (own, draw and draw.absolute())

    with cache_until_done(images, title, whole_key, gallery=gallery, however_short=bool(draw)) as cache:
        if draw:
            _require_drawable(draw, cache, job)
        with closing(run_pass(images, job, title, work, cache, show=show)) as results:
            # A requeued job would add its first lines to the log again, so they wait for the last.
            for _, lines in list(results) if is_submitted() else results:
                for report in map(json.loads, lines.tobytes().splitlines()):
                    if "error" in report and is_photo_file(images.path):
                        raise InputError(
                            f"{images.path}: {report['error']}. Give a photo, or a folder of photos."
                        )
                    yield report


def _require_drawable(draw: Path, cache: Path | None, job: Job) -> None:
    """Refuse a used folder, unless the same work has begun to draw there, which its cache's folder shows."""
    if job.on_main(lambda: cache and cache.exists() and any(draw.glob("*"))):
        return
    job.on_main(lambda: require_unused(draw))
    job.on_all(lambda: discard(cache))  # the copies of its photos are gone
    if cache:
        with suppress(OSError):  # the first block explains it
            cache.mkdir(parents=True, exist_ok=True)
