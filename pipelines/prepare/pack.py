"""Packing aligned crops into one RecordIO file."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2

from ..data.dataset import Record, open_dataset
from ..data.formats.aligned import SOURCES_FILE, copy_sources, is_aligned_set, read_manifest, source_paths
from ..data.formats.folder import PeopleFolder
from ..data.formats.index import offsets_of
from ..data.formats.interface import Reading
from ..data.formats.recordio import MAX_LABEL, write_recordio
from ..data.formats.samples import Sample
from ..data.formats.shards import Shards
from ..data.formats.sources import holds_records, shards_at
from ..data.formats.stream import Stream
from ..data.photos.images import (
    JPEG_OR_PNG,
    CorruptImage,
    check_header,
    decode_image,
    read_image_file,
)
from ..runtime.errors import InputError
from ..runtime.files import require_unused
from ..runtime.outages import Patience
from ..runtime.progress import progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Packed:
    images: int
    identities: int
    skipped: list[str]
    """Each file that was left out, with the cause."""


class _LabelTooLarge(Exception):
    pass


def pack(folder: Path, out: Path, person_depth: int = 1) -> Packed:
    """Write train.rec, train.idx, property and the identities' names to the new folder `out`."""
    require_unused(out)
    if is_aligned_set(folder):
        return _merge(folder, out)
    if shards := Patience().retry_on_outage(partial(shards_at, folder)):
        try:
            return _pack_shards(shards, out)
        except _LabelTooLarge as label:
            log.warning("%s: RecordIO cannot hold the label %s. Packing again, with names.", folder, label)
            return _pack_shards(shards, out, as_names=True)
    if holds_records(folder):
        raise InputError(
            f"{folder}: is a RecordIO set already, and `train` reads it as it is. "
            "Give one folder per identity, tars, Parquet, or a set from `svface align`."
        )
    reading = Reading(person_depth)
    source = reading.patience.retry_on_outage(partial(PeopleFolder, folder, reading))
    if warning := source.nesting_warning:
        log.warning("%s: %s", folder, warning)
    skipped = [f"{folder}: {note}" for note in source.notes() if note != warning]
    listed, names, sizes = source.names(), list[str](), Counter[str]()

    def records() -> Iterator[tuple[int, bytes]]:
        with progress(f"Packing {folder}", len(source.index.rows)) as advance:
            for row, place in enumerate(source.index.rows):
                advance(1)
                record = Record(source, row, int(offsets_of(place)), int(place["size"]), int(place["label"]))
                try:
                    encoded, size = _portable(reading.patience.retry_on_outage(record.read))
                except CorruptImage as cause:
                    skipped.append(record.explain(cause))
                    continue
                if names[-1:] != [listed[record.label]]:
                    names.append(listed[record.label])
                sizes[size] += 1
                yield len(names) - 1, encoded
        if not names:
            example = f" ({skipped[0]})" if skipped else ""
            raise InputError(
                f"{folder}: holds no usable image of any identity{example}. "
                "Give a folder with one subfolder of images per identity."
            )

    images = write_recordio(out, records(), names, sources=[folder])
    _warn_of_sizes(folder, sizes)
    return Packed(images, len(names), skipped)


def _pack_shards(shards: Shards, out: Path, as_names: bool = False) -> Packed:
    """Numeric labels stay as they are, unless they are taken `as_names`."""
    stream = Stream(shards, f"Packing {shards.path}", Patience(), as_names)
    skipped, labels, sizes = list[str](), set[int](), Counter[str]()

    def convert(sample: Sample, label: int) -> tuple[int, bytes, str] | str:
        try:
            sample.fault.raise_if_any()
            return label, *_portable(sample.image)
        except CorruptImage as cause:
            return f"{stream.describe(sample)}: {cause}"

    def records() -> Iterator[tuple[int, bytes]]:
        for result in stream.decoded(convert):
            if isinstance(result, str):
                skipped.append(result)
            elif result[0] > MAX_LABEL and not stream.labels.are_names:
                raise _LabelTooLarge(result[0])
            else:
                labels.add(result[0])
                sizes[result[2]] += 1
                yield result[:2]
        skipped[:0] = [f"{shards.path}: {note}" for note in (*shards.notes, *stream.notes())]
        if not labels:
            example = f" ({skipped[0]})" if skipped else ""
            raise InputError(f"{shards.path}: holds no usable image with a label{example}.")

    images = write_recordio(out, records(), stream.labels.names, sources=shards.files)
    _warn_of_sizes(shards.path, sizes)
    return Packed(images, len(labels), skipped)


def _warn_of_sizes(folder: Path, sizes: Counter[str]) -> None:
    if len(sizes) > 1:
        log.warning(
            "%s: the images have %d sizes (%s). svface resizes them, but arcface_torch does not.",
            folder,
            len(sizes),
            ", ".join(f"{count:,} of {size}" for size, count in sizes.most_common(3)),
        )


def _merge(folder: Path, out: Path) -> Packed:
    """Pack an aligned set. Its crops stay as they are, and identities without a crop lose their labels."""
    dataset, skipped, patience = open_dataset([folder]), list[str](), Patience()
    has_sources, corrupt = source_paths(folder) is not None, set[int]()
    if has_sources and len(dataset) != read_manifest(folder).images:
        log.warning(
            "%s: left out %s, since corruption has changed the number of records", folder, SOURCES_FILE
        )
        has_sources = False

    def add_sources(draft: Path) -> None:
        if has_sources:
            copy_sources(folder, draft, without=corrupt)

    def records() -> Iterator[tuple[int, bytes]]:
        with progress(f"Packing {folder}", len(dataset)) as advance:
            for record in dataset.each_record(range(len(dataset))):
                advance(1)
                try:
                    check_header(image := patience.retry_on_outage(record.read))
                except CorruptImage as cause:
                    skipped.append(record.explain(cause))
                    corrupt.add(record.row)
                else:
                    yield record.label, image

    images = write_recordio(out, records(), dataset.sources[0].names(), add_sources, [folder])
    return Packed(images, dataset.num_classes, skipped)


def read_portable(path: str) -> tuple[bytes, str]:
    """A JPEG or PNG as it is, anything else as PNG, which every reader of RecordIO takes; and its size."""
    return _portable(read_image_file(path))


def as_jpeg_or_png(encoded: bytes) -> bytes:
    """As `read_portable`, for an image that has been decoded before."""
    check_header(encoded)
    return encoded if encoded.startswith(JPEG_OR_PNG) else _portable(encoded)[0]


def _portable(encoded: bytes) -> tuple[bytes, str]:
    image = decode_image(encoded)
    if not encoded.startswith(JPEG_OR_PNG):
        encoded = cv2.imencode(".png", image[..., ::-1])[1].tobytes()
    return encoded, f"{image.shape[1]}x{image.shape[0]}"
