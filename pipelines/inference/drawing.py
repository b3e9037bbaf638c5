"""Copies of photos with their faces marked."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..data.photos.images import encode_jpeg, is_photo_name, shrunk
from ..detect.faces import Faces
from ..runtime.files import atomic, make_folder
from ..runtime.permissions import Sources, restrict

MAX_JPEG_SIDE = 65_500
GREEN, YELLOW = (0, 230, 0), (255, 230, 0)


class Copies:
    """A folder of JPEGs, named as their photos are and as private as `sources`."""

    def __init__(self, folder: Path, sources: Sources) -> None:
        self._folder, self._denied = folder, cache(partial(make_folder, folder, sources))

    def save(self, picture: np.ndarray, name: str) -> None:
        """Save a picture under a name that no other photo's copy has."""
        path = self._folder / _below_a_folder(name)
        if path.suffix.lower() not in (".jpg", ".jpeg") or is_photo_name(path.stem):
            path = path.with_name(f"{path.name}.jpg")
        denied = self._denied()
        with atomic(path) as draft:
            draft.write_bytes(encode_jpeg(shrunk(picture, MAX_JPEG_SIDE / max(picture.shape))))
            restrict(draft, denied)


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


def labelled_boxes(photo: np.ndarray, boxes: Iterable[tuple[np.ndarray, str, bool]]) -> np.ndarray:
    """Draw each box with its caption on a copy, in green if its flag is set and otherwise in yellow."""
    picture = Image.fromarray(photo)
    canvas = ImageDraw.Draw(picture)
    for box, caption, is_known in boxes:
        (left, top, right, bottom), colour = box.tolist(), GREEN if is_known else YELLOW
        canvas.rectangle((left, top, right, bottom), outline=colour, width=max(round((right - left) / 80), 2))
        font = _font(max(round((right - left) / 8), 11))
        text = "".join(filter(str.isprintable, caption))
        _, _, width, height = canvas.textbbox((0, 0), text, font)
        x, y = max(min(left, picture.width - width - 4), 0), max(top - height - 3, 0)
        canvas.rectangle((x, y, x + width + 4, y + height + 3), fill=colour)
        canvas.text((x + 2, y), text, "black", font)
    return np.asarray(picture)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    with suppress(OSError):
        return ImageFont.truetype("DejaVuSans.ttf", size)  # it has more letters than Pillow's own
    return ImageFont.load_default(size)


def _below_a_folder(name: str) -> Path:
    """Make a name safe as a relative path: in a list or a data set it may be absolute or contain `..`."""
    return Path(*("_" + part if part in ("", "..") else part for part in name.replace("\0", "_").split("/")))
