"""`svface identify`: the name of every face in every photo."""

import itertools
import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...data.open_images import open_photos
from ...data.photos.images import CorruptImage
from ...detect.stream import PHOTOS_PER_BATCH, in_batches, read_photo, working_threads
from ...runtime.job import Job
from ...runtime.threads import batched
from ..cropping import UNREADABLE, Skip
from ..drawing import Copies, labelled_boxes
from ..face_pipeline import Found, NoThreshold
from ..opening import embedding_key
from ..options import ModelChoice
from ..photo_reports import Report, report_photos
from ..recognizer import open_pipeline
from .open_gallery import Match, OpenGallery
from .store import stamp_of
from .threshold import SearchThreshold

log = logging.getLogger(__name__)


def identify(
    model: ModelChoice,
    folder: Path,
    path: Path,
    job: Job,
    *,
    root: Path | None = None,
    far: float | None = None,
    cosine: float | None = None,
    draw: Path | None = None,
    show_progress: bool = True,
) -> Generator[Report, None, None]:
    """Yield every photo's report, with the threshold that was used. `draw` is a new folder for copies."""
    gallery = OpenGallery(folder, pipeline := open_pipeline(model, job))
    threshold, images = _threshold(gallery, far, cosine), open_photos(path, job, root)
    used = {"threshold": threshold and threshold.cosine, "far": threshold and threshold.far}
    if images.are_crops and pipeline.detector:
        log.info("%s holds aligned crops, so no detector runs.", path)
        pipeline = replace(pipeline, detector=None)
    copies = Copies(draw, [root, *images.sources()]) if draw else None

    def find(positions: list[int]) -> Iterator[tuple[int, Found]]:
        for at in positions:
            name, pixels = images.name(at), read_photo(partial(images.read, at))
            if isinstance(pixels, CorruptImage):
                yield at, (name, Skip(UNREADABLE, str(pixels)))
            else:
                yield at, (name, pipeline.portraits(pixels, name))

    def reports(positions: Iterator[int]) -> Generator[Report, None, None]:
        with closing(in_batches(find, positions, working_threads(job.device))) as seen:
            # One pass over a large gallery serves the faces of many photos.
            for batch in batched(seen, 4 * PHOTOS_PER_BATCH):
                faces = pipeline.faces([found for _, found in batch])
                matches = iter(gallery.match(list(itertools.chain(*faces)), threshold))
                for (at, (name, found)), own in zip(batch, faces, strict=True):
                    named = list(itertools.islice(matches, len(own)))
                    report = {"path": name, "faces": list(map(_plain, named))}
                    if isinstance(found, Skip):
                        report["error" if found.reason == UNREADABLE else "no_face"] = found.detail
                    if copies and "error" not in report:
                        boxes = [
                            (each.face.box, _caption(each, threshold), bool(each.person)) for each in named
                        ]
                        copies.save(labelled_boxes(images.pixels(at), boxes), name)
                    yield report | used

    def key() -> object:
        of_model = embedding_key(pipeline.embedder, model.flip, model.detector, pipeline.detector)
        return of_model and (of_model, stamp_of(folder), used)

    return report_photos(images, job, "Identifying", reports, key, draw, show_progress, folder)


def _threshold(gallery: OpenGallery, far: float | None, cosine: float | None) -> SearchThreshold | None:
    gallery.populated()
    try:
        chosen = gallery.threshold(far, cosine)
    except NoThreshold as error:
        if far:
            raise
        log.warning("%s Until then nobody is named.", error)
        return None
    rate = f", for a false-accept rate of {chosen.far:g} per search" if chosen.far else ""
    log.info("The threshold is %.4f%s, %s.", chosen.cosine, rate, chosen.origin)
    return chosen


def _caption(match: Match, threshold: SearchThreshold | None) -> str:
    unnamed = "undecided" if match.face.poor else "unknown" if threshold else "no threshold"
    return f"{match.person or unnamed} {match.score:.2f}"


def _plain(match: Match) -> dict[str, Any]:
    return {
        "box": match.face.box.astype(float).round(2).tolist(),
        "person": match.person,
        "score": match.score,
        "nearest": match.nearest,
        "detector_score": match.face.score,
        "quality": match.face.quality,
        "undecided": match.face.poor,
    }
