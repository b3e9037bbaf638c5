"""Packing aligned crops into one RecordIO file."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2

from ..data.formats.aligned import SOURCES_FILE, copy_sources, read_manifest, source_paths
from ..data.formats.recordio import MAX_LABEL, write_recordio
from ..data.formats.shards import holds_shards
from ..data.formats.sources import holds_records
from ..data.photos.folders import is_aligned_set
from ..data.photos.images import JPEG_OR_PNG, check_header, decode_image
from ..data.photos.reading import Reading
from ..runtime.errors import InputError
from ..runtime.files import require_unused
from .scan import Scan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Packed:
    images: int
    identities: int
    skipped: list[str]
    """Each file that was left out, with the cause."""


class _LabelTooLarge(Exception):
    pass


def pack(path: Path, out: Path, reading: Reading | None = None) -> Packed:
    """Write train.rec, train.idx, property and the identities' names to the new folder `out`."""
    require_unused(out)
    if holds_records(path) and not is_aligned_set(path) and not holds_shards(path):
        raise InputError(
            f"{path}: is a RecordIO set already, and `train` reads it as it is. "
            "Give one folder per identity, a list, tars, Parquet, or a set from `svface align`."
        )
    try:
        return _pack(path, out, Scan(path, reading or Reading(), "Packing"))
    except _LabelTooLarge as label:
        log.warning("%s: RecordIO cannot hold the label %s. Packing again, with names.", path, label)
        return _pack(path, out, Scan(path, reading or Reading(), "Packing", as_names=True))


def _pack(path: Path, out: Path, scan: Scan) -> Packed:
    """Write the set. Numeric labels stay as they are, and names are numbered as their images come."""
    names, labels, sizes, skipped = dict[str, int](), set[int](), Counter[str](), dict[int, str]()

    def records() -> Iterator[tuple[int, bytes]]:
        for position, result in enumerate(scan.results(_portable)):
            if isinstance(result, str):
                skipped[position] = result
                continue
            person, (file, size) = result
            if isinstance(person, int) and person > MAX_LABEL:
                raise _LabelTooLarge(person)
            labels.add(label := names.setdefault(person, len(names)) if isinstance(person, str) else person)
            sizes[size] += 1
            yield label, file
        if not labels:
            cause = "".join(f" ({problem})" for problem in [*scan.notes(), *skipped.values()][:1])
            raise InputError(
                f"{path}: holds no usable image with a label{cause}. Run `svface inspect` on it."
            )

    def add_sources(draft: Path) -> None:
        if not is_aligned_set(path) or source_paths(path) is None:
            return
        if sizes.total() + len(skipped) == read_manifest(path).images:
            copy_sources(path, draft, without=skipped)
        else:
            log.warning(
                "%s: left out %s, since corruption has changed the number of records", path, SOURCES_FILE
            )

    images = write_recordio(out, records(), names, add_sources, scan.sources)
    if len(sizes) > 1:
        commonest = ", ".join(f"{count:,} of {size}" for size, count in sizes.most_common(3))
        text = "%s: the images have %d sizes (%s). svface resizes them, but arcface_torch does not."
        log.warning(text, path, len(sizes), commonest)
    return Packed(images, len(labels), [*scan.notes(), *skipped.values()])


def as_jpeg_or_png(encoded: bytes) -> bytes:
    """Return a JPEG or PNG as it is and anything else as PNG, which every reader of RecordIO takes."""
    check_header(encoded)
    return encoded if encoded.startswith(JPEG_OR_PNG) else _portable(encoded)[0]


def _portable(encoded: bytes) -> tuple[bytes, str]:
    """Decode an image, and return it as JPEG or PNG with its size."""
    image = decode_image(encoded)
    if not encoded.startswith(JPEG_OR_PNG):
        encoded = cv2.imencode(".png", image[..., ::-1])[1].tobytes()
    return encoded, f"{image.shape[1]}x{image.shape[0]}"
