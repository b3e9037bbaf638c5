"""Detecting the faces in a photo, a folder or a data set, and drawing them."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..data.formats.sources import holds_records
from ..data.named_images import NamedImage, named_images
from ..data.photos.images import CorruptImage, encode_jpeg, is_photo_name, read_image_file, shrunk
from ..detect.choice import DetectorChoice
from ..detect.faces import Faces
from ..detect.opening import open_detector
from ..detect.stream import in_batches, look, working_threads
from ..runtime.errors import InputError
from ..runtime.files import atomic, require_unused
from ..runtime.hardware.device import choose_device
from ..runtime.progress import progress

MAX_JPEG_SIDE = 65_500
GREEN, YELLOW = (0, 230, 0), (255, 230, 0)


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
    is_set = holds_records(images)
    alone = os.path.isfile(images) and not is_set  # noqa: PTH113 (Path's can raise)
    photos = [NamedImage(images.name, partial(read_image_file, images))] if alone else named_images(images)
    if draw:
        require_unused(draw)
    detector = open_detector(choice)

    def work(batch: list[NamedImage]) -> Iterator[dict[str, Any]]:
        for (name, _), seen in zip(batch, look(detector, [photo.read for photo in batch]), strict=True):
            if isinstance(seen, CorruptImage):
                if alone:
                    raise InputError(f"{images}: {seen}. Give a photo, or a folder of photos.")
                yield {"path": name, "faces": [], "error": str(seen)}
                continue
            if draw:
                _save(marked(*seen), draw / (_below_a_folder(name) if is_set else name))
            yield {"path": name, "faces": _plain(seen[1])}

    with progress("Detecting", len(photos), show=show_progress) as advance:
        for result in in_batches(work, photos, working_threads(choose_device())):
            yield result
            advance(1)


def marked(photo: np.ndarray, faces: Faces) -> np.ndarray:
    picture = photo.copy()
    for box, score, points, side in zip(*faces, faces.sides, strict=True):
        weight, (left, top, right, bottom) = max(round(side / 100), 1), box.round().astype(int).tolist()
        cv2.rectangle(picture, (left, top), (right, bottom), GREEN, weight)
        if side < 30:  # marks would hide the face
            continue
        place, size = (left, top - 3 * weight), 0.4 * weight
        cv2.putText(
            picture, f"{score:.2f}", place, cv2.FONT_HERSHEY_SIMPLEX, size, GREEN, weight, cv2.LINE_AA
        )
        for point in points[np.isfinite(points).all(1)].round().astype(int).tolist():
            cv2.circle(picture, point, weight + 1, YELLOW, cv2.FILLED, cv2.LINE_AA)
    return picture


def _below_a_folder(name: str) -> Path:
    """Make a name safe as a relative path: in a data set it may be absolute or contain `..`."""
    return Path(*("_" + part if part in ("", "..") else part for part in name.replace("\0", "_").split("/")))


def _save(picture: np.ndarray, path: Path) -> None:
    """Save as a JPEG, under a name that no other photo's copy has."""
    if path.suffix.lower() not in (".jpg", ".jpeg") or is_photo_name(path.stem):
        path = path.with_name(f"{path.name}.jpg")
    with atomic(path) as draft:
        draft.write_bytes(encode_jpeg(shrunk(picture, MAX_JPEG_SIDE / max(picture.shape))))


def _plain(faces: Faces) -> list[dict[str, Any]]:
    return [
        {
            "box": box.round(2).tolist(),
            "score": float(score),
            "landmarks": points.round(2).tolist() if np.isfinite(points).all() else None,
        }
        for box, score, points in zip(*faces, strict=True)
    ]
