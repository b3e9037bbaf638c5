"""A folder of aligned crops a person, or a set from `svface align`, to one RecordIO file."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2

from ..runtime.errors import InputError
from ..runtime.files import require_unused
from ..runtime.progress import progress
from .aligned import is_aligned_set
from .dataset import open_dataset
from .images import JPEG_OR_PNG, BrokenImage, check_header, decode_image, read_image_file
from .recordio import write_recordio
from .sources import loose_images, people_in

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Packed:
    images: int
    identities: int
    skipped: list[str]
    """Each file that was left out, with the cause."""


def pack(folder: Path, out: Path) -> Packed:
    """Write train.rec, train.idx, property and the people's names to the new folder `out`."""
    if is_aligned_set(folder):
        return _merge(folder, out)
    skipped = [f"{folder / name}: is in no person's folder" for name in loose_images(folder)]
    names: list[str] = []
    sizes = Counter[str]()

    def records() -> Iterator[tuple[int, bytes]]:
        with progress(f"Packing {folder}", sum(len(files) for _, files in people_in(folder))) as advance:
            for name, files in people_in(folder):
                label = len(names)
                for file in files:
                    advance(1)
                    try:
                        encoded, size = read_portable(file.path)
                    except BrokenImage as cause:
                        skipped.append(f"{file.path}: {cause}")
                        continue
                    names[label:] = [name]
                    sizes[size] += 1
                    yield label, encoded
        if not names:
            example = f" ({skipped[0]})" if skipped else ""
            raise InputError(
                f"{folder}: holds no usable image of any person{example}. "
                "Give a folder with a subfolder of images a person."
            )

    images = write_recordio(out, records(), names)
    if len(sizes) > 1:
        log.warning(
            "%s: the images have %d sizes (%s). svface resizes them, but arcface_torch does not.",
            folder,
            len(sizes),
            ", ".join(f"{count:,} of {size}" for size, count in sizes.most_common(3)),
        )
    return Packed(images, len(names), skipped)


def _merge(folder: Path, out: Path) -> Packed:
    """Its crops stay as they are. Labels close up over the people who got none."""
    require_unused(out)
    dataset, skipped = open_dataset([folder]), list[str]()

    def records() -> Iterator[tuple[int, bytes]]:
        with progress(f"Packing {folder}", len(dataset)) as advance:
            for record in dataset.each_record(range(len(dataset))):
                advance(1)
                try:
                    check_header(image := record.read())
                except BrokenImage as cause:
                    skipped.append(record.explain(cause))
                else:
                    yield record.label, image

    return Packed(write_recordio(out, records(), dataset.sources[0].names()), dataset.num_classes, skipped)


def read_portable(path: str) -> tuple[bytes, str]:
    """A JPEG or PNG as it is, anything else as PNG, which every reader of RecordIO takes; and its size."""
    encoded = read_image_file(path)
    image = decode_image(encoded)
    if not encoded.startswith(JPEG_OR_PNG):
        encoded = cv2.imencode(".png", image[..., ::-1])[1].tobytes()
    return encoded, f"{image.shape[1]}x{image.shape[0]}"
