"""The forms in which a program may hand photos to svface."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from os import PathLike
from typing import IO, TYPE_CHECKING, Any, Union

import numpy as np

from ...runtime.files import expand_user
from .images import MAX_BYTES, CorruptImage, as_rgb, decode_image, read_image_file

if TYPE_CHECKING:
    from PIL import Image

Photo = Union[str, PathLike[str], bytes, IO[bytes], np.ndarray, "Image.Image"]


def is_one_photo(photos: object) -> bool:
    if isinstance(photos, np.ndarray):
        return photos.ndim != 4
    is_a_file = isinstance(photos, str | bytes | bytearray | memoryview) or hasattr(photos, "read")
    return is_a_file or not isinstance(photos, Iterable)


def named_pixels(photos: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a name for messages and the RGB array, for one photo or for each of several."""
    for at, photo in enumerate([photos] if is_one_photo(photos) else photos):
        name = str(photo) if isinstance(photo, str | PathLike) else f"photo {at}"
        try:
            pixels = _pixels(photo)
        except CorruptImage as error:
            raise CorruptImage(f"{name}: {error}.") from error
        yield name, pixels


def _pixels(photo: Any) -> np.ndarray:
    # Whoever has a PIL image has imported its class. Another thread may be halfway through that import.
    pil_image = getattr(sys.modules.get("PIL.Image"), "Image", ())
    if isinstance(photo, (np.ndarray, pil_image)):
        return as_rgb(photo)
    if isinstance(photo, str | PathLike):
        if os.path.isdir(expand_user(photo)):  # noqa: PTH112 (Path's can raise)
            raise CorruptImage('is a folder. Give its photos, as in Path(folder).glob("*.jpg")')
        return decode_image(read_image_file(expand_user(photo)))
    if hasattr(photo, "read") and not isinstance(photo, io.TextIOBase):
        photo = photo.read(MAX_BYTES)
    if isinstance(photo, bytes | bytearray | memoryview):
        return decode_image(bytes(photo))
    raise CorruptImage(
        f"is a {type(photo).__name__}. Give a path, a file or its bytes, a PIL image or an RGB array"
    )
