"""The teacher's embeddings of the plain crops, computed once across ranks and memory-mapped."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from ...data.dataset import Dataset
from ...data.named_images import NamedImage
from ...inference.extraction import Extracted, extract
from ...runtime.job import Job
from ...runtime.outages import Patience
from ...runtime.workspace import Workspace, ranges
from .teacher import Teacher

MOST_BLOCKS, SMALLEST_BLOCK = 128, 256  # each mapped block holds a file descriptor


class TeacherCache:
    """All ranks build it together. A corrupt image has a row of zeros."""

    def __init__(
        self, folder: Path, teacher: Teacher, dataset: Dataset, job: Job, patience: Patience
    ) -> None:
        self._size, workspace = max(-(-len(dataset) // MOST_BLOCKS), SMALLEST_BLOCK), Workspace(folder, job)

        def embed(block: range) -> np.ndarray:
            found = embed_records(teacher, dataset, block, patience, lambda _: workspace.stop_if_asked())
            rows = np.zeros((len(block), teacher.embedder.dim), np.float16)
            rows[found.found] = found.embeddings
            return rows

        name = f"{teacher.digest.hex()[:16]}-{dataset.fingerprint[:16]}"
        blocks = ranges(len(dataset), self._size)
        self._blocks = list(workspace.table(name, "Caching the teacher (blocks)", blocks, embed).blocks())

    def __getitem__(self, indices: Iterable[int]) -> np.ndarray:
        return np.stack([self._blocks[index // self._size][index % self._size] for index in indices])


def embed_records(
    teacher: Teacher,
    dataset: Dataset,
    indices: np.ndarray | range,
    patience: Patience,
    advance: Callable[[int], None] = lambda _: None,
) -> Extracted:
    """With flip fusion, since the student sees each crop either way round."""
    images = (
        NamedImage(record.source.describe(record.row), partial(patience.retry_on_outage, record.read))
        for record in dataset.each_record(indices)
    )
    return extract(teacher.embedder, images, len(indices), None, flip=True, advance=advance)
