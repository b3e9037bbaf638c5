"""`svface identify`: the name of every face in a photo, a folder or a data set."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...data.named_images import NamedImage, NamedImages
from ...data.photos.images import CorruptImage
from ...detect.stream import PHOTOS_PER_BATCH, in_batches, read_photo, working_threads
from ...runtime.errors import InputError
from ...runtime.hardware.device import choose_device
from ...runtime.progress import progress
from ...runtime.threads import batched
from ..cropping import UNREADABLE, Skip
from ..drawing import Copies, labelled_boxes
from ..face_pipeline import Found
from ..find import photos_at
from .open_gallery import Match, OpenGallery
from .threshold import SearchThreshold

log = logging.getLogger(__name__)


def identify(
    gallery: OpenGallery,
    photos: Path,
    threshold: SearchThreshold | None,
    draw: Path | None = None,
    *,
    show_progress: bool = True,
) -> Iterator[dict[str, Any]]:
    """Yield for each photo its `path` and `faces`, and why it has none. `draw` is a new folder for copies."""
    (images, alone), pipeline = photos_at(photos), gallery.pipeline
    if isinstance(images, NamedImages) and images.are_crops and pipeline.detector:
        log.info("%s holds aligned crops, so no detector runs.", photos)
        pipeline = replace(pipeline, detector=None)
    copies = Copies(draw, photos) if draw else None

    def find(batch: list[NamedImage]) -> Iterator[tuple[NamedImage, Found]]:
        for image in batch:
            if isinstance(pixels := read_photo(image.read), CorruptImage):
                if alone:
                    raise InputError(f"{photos}: {pixels}. Give a photo, or a folder of photos.")
                yield image, (image.name, Skip(UNREADABLE, str(pixels)))
            else:
                yield image, (image.name, pipeline.portraits(pixels, image.name))

    with progress("Identifying", len(images), show=show_progress) as advance:
        # One pass over a large gallery serves the faces of many photos.
        for batch in batched(
            in_batches(find, images, working_threads(choose_device())), 4 * PHOTOS_PER_BATCH
        ):
            faces = pipeline.faces([found for _, found in batch])
            matches = iter(gallery.match(list(itertools.chain(*faces)), threshold))
            for (image, (name, found)), own in zip(batch, faces, strict=True):
                named = list(itertools.islice(matches, len(own)))
                if copies and not isinstance(pixels := read_photo(image.read), CorruptImage):
                    boxes = [(each.face.box, _caption(each, threshold), bool(each.person)) for each in named]
                    copies.save(labelled_boxes(pixels, boxes), name)
                result = {"path": name, "faces": list(map(_plain, named))}
                if isinstance(found, Skip):
                    result |= {"error" if found.reason == UNREADABLE else "no_face": found.detail}
                yield result
                advance(1)


def _caption(match: Match, threshold: SearchThreshold | None) -> str:
    return f"{match.person or ('unknown' if threshold else 'no threshold')} {match.score:.2f}"


def _plain(match: Match) -> dict[str, Any]:
    return {
        "box": match.face.box.astype(float).round(2).tolist(),
        "person": match.person,
        "score": match.score,
        "nearest": match.nearest,
        "detector_score": match.face.score,
    }
