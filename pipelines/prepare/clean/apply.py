"""Writing the cleaned set: the kept images byte for byte, under their new labels, as RecordIO."""

import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ...data.formats.aligned import SOURCES_FILE, new_table, path_cell
from ...data.formats.interface import READ_THREADS
from ...data.formats.recordio import write_recordio
from ...data.photos.image_set import ImageSet
from ...data.photos.images import CorruptImage
from ...runtime.blocks import ranges
from ...runtime.errors import InputError
from ...runtime.files import sync, writing
from ...runtime.progress import progress
from ...runtime.threads import in_order
from ..pack import as_jpeg_or_png
from .decisions_file import DROP, Labelling

log = logging.getLogger(__name__)

READS_PER_TASK = 64
RECORDS = "train.rec"


def write_cleaned(
    images: ImageSet, labelling: Labelling, out: Path, staging: Path, between: Callable[[], None]
) -> tuple[int, int]:
    """Return the numbers of images and identities. A set in `out` stays until the new one is complete."""
    kept = np.flatnonzero(labelling.labels != DROP)
    kept = kept[labelling.labels[kept].argsort(kind="stable")]
    is_written, names = np.ones(len(kept), bool), list[str]()

    def read(block: range) -> list[bytes | None]:
        files: list[bytes | None] = []
        for at in kept[block.start : block.stop]:
            try:
                files.append(as_jpeg_or_png(images.read(at)))
            except CorruptImage:
                files.append(None)
        return files

    def records() -> Iterator[tuple[int, bytes]]:
        last, blocks = DROP, ranges(len(kept), READS_PER_TASK)
        with progress(f"Writing {out}", len(kept)) as advance:
            for block, files in zip(blocks, in_order(read, blocks, READ_THREADS), strict=True):
                between()
                for at, file in zip(block, files, strict=True):
                    if file is None:
                        is_written[at] = False
                        continue
                    if (label := labelling.labels[kept[at]]) != last:
                        names.append(labelling.identities[last := label])
                    yield len(names) - 1, file
                advance(len(block))
        if not names:
            raise InputError(
                f"{out}: the decisions leave no image. Check them, and whether --against holds DATA."
            )

    def add_sources(folder: Path) -> None:
        with new_table(folder / SOURCES_FILE, "record", "path") as add:
            for record, at in enumerate(kept[is_written]):
                add([record, path_cell(images.name(at))])

    shutil.rmtree(staging, ignore_errors=True)
    count = write_recordio(staging, records(), names, add_sources)
    if len(corrupt := kept[~is_written]):
        log.warning(
            "Left out %d kept images that are corrupt, such as %s.", len(corrupt), images.name(corrupt[0])
        )
    with writing(out):  # without its records, a half-replaced set does not open
        (out / RECORDS).unlink(missing_ok=True)
        for file in sorted(staging.iterdir(), key=lambda file: file.name == RECORDS):
            file.replace(out / file.name)
        sync(out)
        staging.rmdir()
    return count, len(names)
