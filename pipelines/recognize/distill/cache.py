"""The teacher's embeddings of the plain crops, computed once across ranks and memory-mapped."""

from collections.abc import Generator, Iterable, Sequence
from pathlib import Path

import numpy as np

from ...data.dataset import Dataset
from ...data.record_images import dataset_images
from ...inference.extraction import Extractor, unit_or_zero
from ...runtime.blocks import Advance, BlockFolder, ranges
from ...runtime.job import Job
from ...runtime.outages import Patience
from .teacher import Teacher

MOST_BLOCKS, SMALLEST_BLOCK = 128, 256  # each mapped block holds a file descriptor


class TeacherCache:
    """All ranks build it together. A corrupt image has a row of zeros."""

    def __init__(
        self, folder: Path, teacher: Teacher, dataset: Dataset, job: Job, patience: Patience
    ) -> None:
        self._size = max(-(-len(dataset) // MOST_BLOCKS), SMALLEST_BLOCK)

        def embed(blocks: Sequence[range], advance: Advance) -> Generator[np.ndarray, None, None]:
            # With flip fusion, since the student sees each crop either way round.
            for rows in Extractor(teacher.embedder).blocks(
                dataset_images(dataset, patience), blocks, advance
            ):
                yield unit_or_zero(teacher.embedder, rows)

        name, blocks = (
            f"{teacher.digest.hex()[:16]}-{dataset.fingerprint[:16]}",
            ranges(len(dataset), self._size),
        )
        self._blocks = list(
            BlockFolder(folder, job).streamed(name, "Caching the teacher", blocks, embed).blocks()
        )

    def __getitem__(self, indices: Iterable[int]) -> np.ndarray:
        return np.stack([self._blocks[index // self._size][index % self._size] for index in indices])
