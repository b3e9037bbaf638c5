"""The teacher's embeddings of the plain crops, computed once across ranks and memory-mapped."""

import logging
from collections.abc import Generator, Sequence
from pathlib import Path

import numpy as np

from ...data.dataset import Dataset
from ...data.photos.image_set import ImageSet
from ...data.record_images import dataset_images
from ...inference.extraction import Extractor, unit_or_zero
from ...inference.reuse import embed_what_changed
from ...runtime.blocks import Advance, BlockFolder, ranges
from ...runtime.files import make_folder
from ...runtime.job import Job
from ...runtime.outages import Patience
from .teacher import Teacher

log = logging.getLogger(__name__)

NORM_TOLERANCE = 2e-3  # float16 rounds each value by at most 5e-4 of it
MOST_BLOCKS, SMALLEST_BLOCK = 128, 256  # each mapped block holds a file descriptor


class TeacherCache:
    """A row for each image of a data set: its embedding, or zeros if it is corrupt.

    All ranks build it together. Rows that this teacher has given for another set are copied from there.
    """

    def __init__(
        self, folder: Path, teacher: Teacher, dataset: Dataset, job: Job, patience: Patience
    ) -> None:
        self._size = max(-(-len(dataset) // MOST_BLOCKS), SMALLEST_BLOCK)
        self._embedder, self._images = teacher.embedder, dataset_images(dataset, patience)
        prefix = teacher.digest.hex()[:16]
        name = f"{prefix}-{dataset.fingerprint[:16]}"
        self._folder, self._has_warned = folder / name, False
        job.on_main(lambda: make_folder(self._folder, dataset.sampled_files()))
        blocks = ranges(len(dataset), self._size)
        earlier = sorted(set(folder.glob(f"{prefix}-*")) - {self._folder})
        table = embed_what_changed(
            BlockFolder(folder, job), name, "Caching the teacher", self._images, blocks, self._embed, earlier
        )
        self._blocks = list(table.blocks())

    def __getitem__(self, indices: Sequence[int]) -> np.ndarray:
        """Return these images' rows. One that is no unit vector, as after damage, is embedded again."""
        rows = np.stack([self._blocks[index // self._size][index % self._size] for index in indices])
        norms = np.linalg.norm(rows.astype(np.float32), axis=1)
        if len(damaged := np.flatnonzero(~(abs(norms - 1) < NORM_TOLERANCE))):
            if not self._has_warned:
                text = "%s: has damaged rows, which are embedded again when needed. To mend it, delete it."
                log.warning(text, self._folder)
            self._has_warned = True
            again = [range(indices[at], indices[at] + 1) for at in damaged.tolist()]
            rows[damaged] = np.concatenate(list(self._embed(self._images, again, lambda _: None)))
        return rows

    def _embed(
        self, images: ImageSet, blocks: Sequence[range], advance: Advance
    ) -> Generator[np.ndarray, None, None]:
        # With flip fusion, since the student sees each crop either way round.
        for rows in Extractor(self._embedder).blocks(images, blocks, advance):
            yield unit_or_zero(self._embedder, rows)
