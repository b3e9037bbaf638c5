"""Reading, decoding and resizing image files, one way for the whole project."""

from __future__ import annotations

import base64
import io
import math
import os
import struct
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from ...runtime.errors import InputError
from ...runtime.outages import raise_if_outage

if TYPE_CHECKING:
    from PIL import Image

MAX_PIXELS = 128_000_000
MAX_BYTES = 256 << 20
MAX_WARP_SIDE = 4096
DECODERS = min(os.cpu_count() or 1, 16)  # threads, for a pass over a whole set
HEIF_PLUGIN = next(filter(find_spec, ("pillow_heif", "pi_heif")), None)
OPENCV_FORMATS = "PNG", "WEBP", "BMP", "TIFF", "PPM"
PILLOW_FORMATS = "GIF", "JPEG2000", "AVIF", *(["HEIF"] if HEIF_PLUGIN else [])
FIRST_SUFFIXES = ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".pgm", ".ppm"
"""The endings that release 0.1.0 read. A run that it began reads only these when it resumes."""
BUILT_IN_SUFFIXES = *FIRST_SUFFIXES, ".jpe", ".jpg_large", ".mpo", ".avif", ".gif", ".jp2", ".j2k"
HEIF_SUFFIXES = ".heic", ".heif"
SUFFIXES = BUILT_IN_SUFFIXES + (HEIF_SUFFIXES if HEIF_PLUGIN else ())
PHOTO_SUFFIXES = (
    *BUILT_IN_SUFFIXES, *HEIF_SUFFIXES,
    ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2",
)  # fmt: skip
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
JPEG_OR_PNG = JPEG_START, b"\x89PNG"
JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class CorruptImage(InputError):
    """An image or its record cannot be used. The message is the cause; the caller knows the file."""


def decode_image(encoded: bytes) -> np.ndarray:
    """Decode an image file to height x width x 3 uint8 RGB, turned upright by its EXIF orientation."""
    check_header(encoded)
    if needs_pillow(encoded):
        return _decode_with_pillow(encoded)
    try:
        image = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR)
    except cv2.error:
        image = None
    if image is None:
        raise CorruptImage("the image is corrupt or cut short")
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def needs_pillow(encoded: bytes) -> bool:
    """Whether a file is GIF, JPEG 2000, AVIF or HEIC, which OpenCV and DALI read in some builds at most."""
    return encoded.startswith((b"GIF8", b"\xff\x4f\xff\x51")) or encoded[4:8] in (b"jP  ", b"ftyp")


def _open_with_pillow(encoded: bytes) -> Image.Image:
    """Read an image's header. Pillow is imported late throughout, since JPEGs do not need it."""
    from PIL import Image

    if HEIF_PLUGIN and needs_pillow(encoded):
        import_module(HEIF_PLUGIN).register_heif_opener()
    return Image.open(
        io.BytesIO(encoded), formats=PILLOW_FORMATS if needs_pillow(encoded) else OPENCV_FORMATS
    )


def _decode_with_pillow(encoded: bytes) -> np.ndarray:
    try:
        with _open_with_pillow(encoded) as image:
            return as_rgb(image)
    except Exception as error:  # each plugin has errors of its own
        raise CorruptImage("the image is corrupt or cut short") from error


def as_rgb(image: np.ndarray | Image.Image) -> np.ndarray:
    """Convert a caller's array or PIL image to the pixels that `decode_image` gives for its file."""
    if not isinstance(image, np.ndarray):
        from PIL import Image, ImageOps

        _require_within_limit(image.height, image.width)  # Pillow has read only the header so far
        if image.mode in ("I", "F"):
            raise CorruptImage(f"the image's mode, {image.mode}, has no known range. Convert it to RGB")
        try:
            upright = ImageOps.exif_transpose(image)
        except (OSError, ValueError) as error:  # Pillow decodes only now
            raise CorruptImage(f"the image cannot be decoded ({error})") from error
        except (AssertionError, AttributeError) as error:
            raise CorruptImage("the PIL image's file is closed. Call its `load` before that") from error
        if upright.mode.startswith("I;16"):  # `convert` would clip it to white
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        image = np.array(upright.convert("RGB"))
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise CorruptImage(
            f"the image is {image.dtype} of shape {image.shape}. Give height x width x 3 uint8"
        )
    return np.ascontiguousarray(image)


def encode_jpeg(image: np.ndarray) -> bytes:
    """Encode an RGB image as a JPEG of the quality of insightface's sets."""
    _, encoded = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 95])
    return encoded.tobytes()


def inline_jpeg(image: np.ndarray) -> str:
    """Return an RGB image as a JPEG in base64, for a page or a results file."""
    return base64.b64encode(encode_jpeg(image)).decode()


def check_header(encoded: bytes) -> tuple[int, int]:
    """Return an image's stored height and width. Without decoding, refuse a corrupt or too large one."""
    if not encoded:
        raise CorruptImage("the image is empty")
    height, width = _jpeg_size(encoded) if encoded.startswith(JPEG_START) else _other_size(encoded)
    if min(height, width) < 1:
        raise CorruptImage("the image's header is corrupt")
    _require_within_limit(height, width)
    return height, width


def _require_within_limit(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise CorruptImage(f"the image has {width}x{height} pixels, over the limit of {MAX_PIXELS:,}")


def _jpeg_size(encoded: bytes) -> tuple[int, int]:
    # Pillow would do, but this runs for every training sample and Pillow takes a third of a decode.
    at, end = 2, encoded.rfind(JPEG_END)
    while 0 <= (at := encoded.find(b"\xff", at)) < end - 8:
        marker = encoded[at + 1]
        if marker in JPEG_FRAME_MARKERS:
            return struct.unpack_from(">HH", encoded, at + 5)
        is_filler = marker in (0x00, 0xFF)
        at += 1 if is_filler else 2 + (encoded[at + 2] << 8 | encoded[at + 3])
    raise CorruptImage("the JPEG is cut short or its header is corrupt")


def _other_size(encoded: bytes) -> tuple[int, int]:
    from PIL import Image

    try:
        with _open_with_pillow(encoded) as image:
            return image.height, image.width
    except Image.DecompressionBombError as error:
        raise CorruptImage(f"the image is over the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # each plugin has errors of its own
        if encoded[4:11] == b"ftyphei" and not HEIF_PLUGIN:
            raise CorruptImage("a HEIC image, which needs `pip install pillow-heif`") from error
        raise CorruptImage("not a JPEG, PNG or other image that svface reads") from error


def read_image_file(path: Path | str | bytes, *, was_there: bool = False) -> bytes:
    """Return a file's bytes. An outage, or the loss of a file that `was_there`, is `StorageUnavailable`."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise CorruptImage(f"the file is over the limit of {MAX_BYTES >> 20} MiB")
            return file.readall()
    except OSError as error:
        raise_if_outage(path, error, was_there=was_there)
        raise CorruptImage(f"the file cannot be read ({error.strerror})") from error


def resize(image: np.ndarray, side: int, window: np.ndarray | None = None) -> np.ndarray:
    """Scale an image to a square, or only its `window`: top, left, bottom, right as shares of its sides.

    The filter is DALI's antialiased bilinear one, which OpenCV lacks, so a model is shown the same
    picture in training and afterwards.
    """
    height, width = image.shape[:2]
    if window is None and height == width == side:
        return image
    top, left, bottom, right = (0, 0, 1, 1) if window is None else window.tolist()
    box = left * width, top * height, right * width, bottom * height
    from PIL import Image

    return np.array(Image.fromarray(image).resize((side, side), Image.Resampling.BILINEAR, box))


def halved(image: np.ndarray) -> np.ndarray:
    """Return the mean of every 2 x 2 pixels. An odd last row or column is dropped."""
    height, width = image.shape[0] // 2, image.shape[1] // 2
    return cv2.resize(image[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)


def shrunk(image: np.ndarray, scale: float) -> np.ndarray:
    """Shrink an image by `scale`, if that is below 1. Halving first lets every pixel count, and is quick."""
    if scale >= 1:
        return image
    height, width = (max(round(side * scale), 1) for side in image.shape[:2])
    while image.shape[0] >= 2 * height and image.shape[1] >= 2 * width:
        image = cv2.resize(image, ((image.shape[1] + 1) // 2, (image.shape[0] + 1) // 2))
    return cv2.resize(image, (width, height))


def warped(image: np.ndarray, matrix: np.ndarray, side: int) -> np.ndarray:
    """Return the square that a similarity [2, 3] maps an image onto, with black beyond the image.

    Where it shrinks much, bilinear samples would skip pixels. It is then taken at a multiple
    of its size and averaged down.
    """
    scale = math.hypot(matrix[0, 0], matrix[0, 1])
    if scale >= 0.7:
        return cv2.warpAffine(image, matrix, (side, side))
    factor = min(math.ceil(0.7 / scale), MAX_WARP_SIDE // side)
    finer = matrix * factor + ((0, 0, (factor - 1) / 2),)
    large = cv2.warpAffine(image, finer, (side * factor, side * factor))
    return cv2.resize(large, (side, side), interpolation=cv2.INTER_AREA)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_photo_name(name: str) -> bool:
    return name.lower().endswith(PHOTO_SUFFIXES)


def is_photo_file(file: Path) -> bool:
    """Whether a file is a photo, by its name or else by its first bytes."""
    with suppress(OSError), file.open("rb") as opened:
        if opened.read(4).startswith((*JPEG_OR_PNG, b"RIFF")):
            return True
    return is_photo_name(file.name)
