"""Results on disk, computed in blocks across ranks. A block that exists is never computed again."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from .errors import Stopped
from .files import atomic
from .job import Job
from .outages import Patience, raise_if_outage
from .progress import progress
from .requeueing import note_progress
from .threads import batched

T = TypeVar("T")


class Table:
    """An array whose rows lie in a series of .npy files, of which one is open at a time."""

    def __init__(self, files: Sequence[Path], sizes: Sequence[int]) -> None:
        self._files, self._starts = files, np.cumsum([0, *sizes])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def blocks(self) -> Iterator[np.ndarray]:
        return map(_load, self._files)

    def whole(self) -> np.ndarray:
        first = _load(self._files[0])
        rows = np.empty((len(self), *first.shape[1:]), first.dtype)
        for start, block in zip(self._starts, self.blocks(), strict=False):
            rows[start : start + len(block)] = block
        return rows

    def take(self, indices: np.ndarray | range, field: str) -> np.ndarray:
        """One field of the given rows, which may be in any order."""
        indices = np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices
        first = _load(self._files[0])[field]
        values = np.empty((len(indices), *first.shape[1:]), first.dtype)
        order = indices.argsort(kind="stable")
        edges = np.searchsorted(indices[order], self._starts)
        for block in np.flatnonzero(np.diff(edges)).tolist():
            wanted = order[edges[block] : edges[block + 1]]
            values[wanted] = _load(self._files[block])[field][indices[wanted] - self._starts[block]]
        return values


@dataclass(frozen=True)
class Workspace:
    """All ranks make the same calls. Blocks do not depend on the world size, so it may change on resuming."""

    folder: Path
    job: Job

    def table(self, name: str, title: str, blocks: Sequence[T], work: Callable[[T], np.ndarray]) -> Table:
        """`work` gives the rows of one block, and uses no collective."""
        job, files = self.job, [self.folder / name / f"{number:06}.npy" for number in range(len(blocks))]
        left = job.on_main(lambda: [number for number, file in enumerate(files) if not _is_complete(file)])

        def compute(turn: list[int]) -> None:
            self.stop_if_asked()
            if job.rank < len(turn):
                rows = work(blocks[turn[job.rank]])
                with atomic(files[turn[job.rank]]) as draft:
                    np.save(draft, rows)

        with progress(title, len(blocks), done=len(blocks) - len(left), show=job.is_main) as advance:
            for turn in batched(left, job.world_size):
                job.on_all(partial(compute, turn))
                note_progress()
                advance(len(turn))
        return Table(files, job.on_main(lambda: [len(_load(file)) for file in files]))

    def array(self, name: str, title: str, work: Callable[[], np.ndarray]) -> np.ndarray:
        """Computed by rank 0 and memory-mapped by all, so that the ranks of a node share its pages."""
        return next(self.table(name, title, [None], lambda _: work()).blocks())

    def stop_if_asked(self) -> None:
        if self.job.should_stop():
            raise Stopped("Stopped, and kept the finished blocks. Run the same command to resume.")


def ranges(count: int, size: int) -> list[range]:
    """There is at least one, so that a table without rows still has a type."""
    edges = [*range(0, max(count, 1), size), count]
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def _is_complete(file: Path) -> bool:
    try:
        np.load(file, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return False
    return True


def _load(file: Path) -> np.ndarray:
    """On a network file system, another node's file can take a while to appear."""

    def attempt() -> np.ndarray:
        try:
            return np.asarray(np.load(file, mmap_mode="c"))
        except OSError as error:
            raise_if_outage(file, error, was_there=True)
            raise

    return Patience().retry_on_outage(attempt)
