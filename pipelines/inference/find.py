"""Detecting the faces in a photo, a folder or a data set."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..data.formats.sources import holds_records
from ..data.named_images import NamedImage, NamedImages, named_images
from ..data.photos.images import CorruptImage, read_image_file
from ..detect.choice import DetectorChoice
from ..detect.faces import Faces
from ..detect.opening import open_detector
from ..detect.stream import in_batches, look, working_threads
from ..runtime.errors import InputError
from ..runtime.hardware.device import choose_device
from ..runtime.progress import progress
from .drawing import Copies, marked


def find_faces(
    images: Path,
    choice: DetectorChoice | None = None,
    draw: Path | None = None,
    *,
    show_progress: bool = True,
) -> Iterator[dict[str, Any]]:
    """Yield for each photo its `path` and `faces`, and the `error` if it cannot be read.

    `draw` is a new folder for copies with the faces marked.
    """
    photos, alone = photos_at(images)
    copies = Copies(draw, images) if draw else None
    detector = open_detector(choice)

    def work(batch: list[NamedImage]) -> Iterator[dict[str, Any]]:
        for (name, _), seen in zip(batch, look(detector, [photo.read for photo in batch]), strict=True):
            if isinstance(seen, CorruptImage):
                if alone:
                    raise InputError(f"{images}: {seen}. Give a photo, or a folder of photos.")
                yield {"path": name, "faces": [], "error": str(seen)}
                continue
            if copies:
                copies.save(marked(*seen), name)
            yield {"path": name, "faces": _plain(seen[1])}

    with progress("Detecting", len(photos), show=show_progress) as advance:
        for result in in_batches(work, photos, working_threads(choose_device())):
            yield result
            advance(1)


def photos_at(path: Path) -> tuple[list[NamedImage] | NamedImages, bool]:
    """The photos of a folder or a data set, or one photo; and whether it is the latter."""
    if os.path.isfile(path) and not holds_records(path):  # noqa: PTH113 (Path's can raise)
        return [NamedImage(path.name, partial(read_image_file, path))], True
    return named_images(path), False


def _plain(faces: Faces) -> list[dict[str, Any]]:
    return [
        {
            "box": box.round(2).tolist(),
            "score": float(score),
            "landmarks": points.round(2).tolist() if np.isfinite(points).all() else None,
        }
        for box, score, points in zip(*faces, strict=True)
    ]
