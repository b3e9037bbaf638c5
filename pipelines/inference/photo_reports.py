"""What `detect` and `identify` share: a line of JSON for every photo, across ranks and resumable."""

import itertools
import json
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..data.photos.image_set import ImageSet
from ..data.photos.images import is_photo_file
from ..runtime.blocks import Advance
from ..runtime.errors import InputError
from ..runtime.files import require_unused
from ..runtime.job import Job
from .passes import cache_until_done, discard, run_pass

Report = dict[str, Any]
"""A photo's `path` and `faces`, and the `error` if it cannot be read."""


def report_photos(
    images: ImageSet,
    job: Job,
    title: str,
    reports_on: Callable[[Iterator[int]], Iterator[Report]],
    key: Callable[[], object],
    draw: Path | None,
    show: bool,
) -> Iterator[Report]:
    """Yield every photo's report in order, on every rank.

    Args:
        reports_on: yields the report on the photo at each position.
        key: gives all else that the reports depend on.
        draw: the folder that it draws in, which must be new unless the work is resumed.
    """

    def work(blocks: Sequence[range], advance: Advance) -> Generator[np.ndarray, None, None]:
        reports = reports_on(itertools.chain.from_iterable(blocks))
        for block in blocks:
            lines = bytearray()
            for report in itertools.islice(reports, len(block)):
                lines += f"{json.dumps(report)}\n".encode()
                advance(1)
            yield np.frombuffer(lines, np.uint8)

    with cache_until_done(images, lambda: (draw and draw.absolute(), key())) as cache:
        if draw and not job.on_main(lambda: cache and cache.exists() and draw.exists()):
            job.on_main(lambda: require_unused(draw))
            job.on_all(lambda: discard(cache))  # the copies of its photos are gone
        for _, lines in run_pass(images, job, title, work, cache, show=show):
            for report in map(json.loads, lines.tobytes().splitlines()):
                if "error" in report and is_photo_file(images.path):
                    raise InputError(
                        f"{images.path}: {report['error']}. Give a photo, or a folder of photos."
                    )
                yield report
