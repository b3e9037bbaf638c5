"""Writing the cleaned set: the kept images byte for byte, under their new labels, as RecordIO."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...data.formats.aligned import SOURCES_FILE, new_table, path_cell
from ...data.formats.interface import READ_THREADS
from ...data.formats.recordio import write_recordio
from ...data.photos.image_set import ImageSet
from ...data.photos.images import CorruptImage
from ...inference.reuse import READS_PER_TASK
from ...runtime.blocks import stop_if_asked
from ...runtime.errors import InputError
from ...runtime.job import Job
from ...runtime.progress import progress
from ...runtime.swap import swapping
from ...runtime.threads import in_order
from ..scan import as_jpeg_or_png
from ..several_sets import JoinedImages
from .decisions_file import DROP, Labelling

log = logging.getLogger(__name__)


def write_cleaned(images: ImageSet, labelling: Labelling, out: Path, job: Job) -> tuple[int, int]:
    """Write the set in place of any in `out`. Return its numbers of images and identities."""
    kept = np.flatnonzero(labelling.labels != DROP)
    kept = kept[labelling.labels[kept].argsort(kind="stable")]
    is_written, names = np.ones(len(kept), bool), list[str]()

    def read(at: int) -> bytes | None:
        try:
            return as_jpeg_or_png(images.read(at))
        except CorruptImage:
            return None

    def records() -> Iterator[tuple[int, bytes]]:
        last = DROP
        with progress(f"Writing {out}", len(kept)) as advance:
            for number, file in enumerate(in_order(read, map(int, kept), READ_THREADS, READS_PER_TASK)):
                if number % READS_PER_TASK == 0:
                    stop_if_asked(job)
                advance(1)
                is_written[number] = file is not None
                if file is not None:
                    if (label := labelling.labels[kept[number]]) != last:
                        names.append(labelling.identities[last := label])
                    yield len(names) - 1, file
        if not names:
            raise InputError(
                f"{out}: the decisions leave no image. Check them, and whether --against holds DATA."
            )

    def add_sources(folder: Path) -> None:
        joint = images.store if isinstance(images.store, JoinedImages) else None
        with new_table(folder / SOURCES_FILE, "record", "path", *["set"] * bool(joint)) as add:
            for record, at in enumerate(kept[is_written]):
                sets = [joint.locate(int(images.rows[at]))[0].path.absolute()] if joint else []
                add([record, path_cell(images.name(at)), *sets])

    with swapping(out) as new:
        count = write_recordio(new, records(), names, add_sources)
    if len(corrupt := kept[~is_written]):
        log.warning(
            "Left out %d kept images that are corrupt, such as %s.", len(corrupt), images.name(corrupt[0])
        )
    return count, len(names)
