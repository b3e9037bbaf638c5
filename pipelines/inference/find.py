"""`svface detect`: the faces in every photo."""

from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..data.open_images import open_photos
from ..data.photos.images import CorruptImage
from ..detect.choice import DetectorChoice
from ..detect.faces import Faces
from ..detect.opening import open_detector
from ..detect.stream import each_photo, in_batches, working_threads
from ..runtime.job import Job
from .drawing import Copies, marked
from .opening import detector_key
from .photo_reports import Report, report_photos


def find_faces(
    path: Path,
    choice: DetectorChoice | None = None,
    draw: Path | None = None,
    root: Path | None = None,
    job: Job | None = None,
    *,
    show_progress: bool = True,
) -> Generator[Report, None, None]:
    """Yield every photo's report. `draw` is a new folder for copies with the faces marked."""
    job, choice = job or Job.without_torch(), choice or DetectorChoice()
    images, detector = open_photos(path, job, root), open_detector(choice, job.device)
    copies = Copies(draw, [root, *images.sources()]) if draw else None

    def detect(positions: list[int]) -> Iterator[Report]:
        files = [partial(images.read, at) for at in positions]
        found = each_photo(lambda photos: zip(photos, detector.detect(photos), strict=True), files)
        for at, seen in zip(positions, found, strict=True):
            if isinstance(seen, CorruptImage):
                yield {"path": images.name(at), "faces": [], "error": str(seen)}
                continue
            if copies:
                copies.save(marked(*seen), images.name(at))
            yield {"path": images.name(at), "faces": _as_json(seen[1])}

    reports = partial(in_batches, detect, threads=working_threads(job.device))
    return report_photos(
        images, job, "Detecting", reports, partial(detector_key, choice, detector), draw, show_progress
    )


def _as_json(faces: Faces) -> list[dict[str, Any]]:
    return [
        {
            "box": box.round(2).tolist(),
            "score": float(score),
            "landmarks": points.round(2).tolist() if np.isfinite(points).all() else None,
        }
        for box, score, points in zip(*faces, strict=True)
    ]
