"""The one scheduler for long work: it is cut into blocks, which ranks share and a resumed job skips."""

import itertools
import logging
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import TypeVar, cast

import numpy as np

from .errors import InputError, Stopped
from .files import atomic
from .job import Job
from .outages import Patience, raise_if_outage
from .progress import progress
from .requeueing import note_progress
from .threads import batched, in_order

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

USUAL_BLOCKS, LARGEST_BLOCK = 256, 8192
DIGEST_THREADS = 32  # a digest asks for each file's date, and threads hide the storage's latency

Advance = Callable[[int], None]
"""Is told how many more items are done, and raises `Stopped` if the job must stop."""
Work = Callable[[Sequence[T], Advance], Generator[R, None, None]]
"""Is given all blocks of one rank, so that it can read ahead, and yields a result for each in turn."""


def run_blocks(
    job: Job,
    title: str,
    blocks: Sequence[T],
    work: Work[T, R],
    done: Container[int] = (),
    *,
    show: bool = True,
) -> Generator[tuple[T, R], None, None]:
    """Yield each block with its result, on every rank, but for the blocks whose numbers are `done`.

    The ranks work in rounds of a block each, after which all learn of any rank's failure or stop. Progress
    counts a block that is a range as its items.
    """
    left = [block for number, block in enumerate(blocks) if number not in done]
    total = _size(blocks)
    finished = shown = total - _size(left)

    def advance(items: int) -> None:
        nonlocal shown
        stop_if_asked(job)
        step = min(items * job.world_size, total - shown)  # as if all ranks keep up
        show_more(step)
        shown += step

    def take_turn(turn: list[T]) -> R | None:
        stop_if_asked(job)
        return next(results) if job.rank < len(turn) else None

    with (
        progress(title, total, done=finished, show=show and job.is_main) as show_more,
        closing(work(left[job.rank :: job.world_size], advance)) as results,
    ):
        for turn in batched(left, job.world_size):
            yield from zip(turn, cast(list[R], job.on_all(partial(take_turn, turn))), strict=False)
            finished += _size(turn)
            show_more(max(finished - shown, 0))
            shown = max(finished, shown)


def one_by_one(compute: Callable[[T], R]) -> Work[T, R]:
    """Return the `Work` that has nothing to read ahead."""
    return lambda blocks, _: (compute(block) for block in blocks)


def cached(work: Work[T, np.ndarray], folder: Path | None, digest: Callable[[T], str]) -> Work[T, np.ndarray]:
    """Return `work` with each result kept in `folder` under its block's digest, and reused from there."""

    def run(blocks: Sequence[T], advance: Advance) -> Generator[np.ndarray, None, None]:
        assert folder
        files, can_write = [], True
        for name in in_order(digest, blocks, DIGEST_THREADS):
            advance(0)
            files.append(folder / f"{name[:24]}.npy")
        is_new = [not is_complete(file) for file in files]
        if not all(is_new):
            log.info("Reusing the work that an earlier command left in the cache.")
        with closing(work(list(itertools.compress(blocks, is_new)), advance)) as fresh:
            for block, file, new in zip(blocks, files, is_new, strict=True):
                if new:
                    rows = next(fresh)
                elif is_complete(file):
                    rows = _load(file)
                else:  # another command has removed it meanwhile
                    (rows,) = work([block], advance)
                try:
                    if new and can_write:
                        _save(file, rows)
                except InputError as error:
                    log.warning("The results are not cached. %s", error)
                    can_write = False
                yield rows

    return run if folder else work


def stop_if_asked(job: Job) -> None:
    if job.should_stop():
        raise Stopped("Stopped, and kept the finished blocks. The same command resumes.")


class BlockTable:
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

    def take(self, indices: np.ndarray | range, field: str | EllipsisType = ...) -> np.ndarray:
        """Return the given rows, which may be in any order, or one field of them."""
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
class BlockFolder:
    """Tables of results in a folder that all ranks share. Work resumes from it on any number of ranks."""

    folder: Path
    job: Job

    def table(
        self, name: str, title: str, blocks: Sequence[T], compute: Callable[[T], np.ndarray]
    ) -> BlockTable:
        """Return the rows that `compute` gives for each block. It must use no collective."""
        return self.streamed(name, title, blocks, one_by_one(compute))

    def streamed(self, name: str, title: str, blocks: Sequence[T], work: Work[T, np.ndarray]) -> BlockTable:
        """Return the rows that `work` gives for each block. Unlike `table`'s `compute`, it may read ahead."""
        job, files = self.job, self._files(name, blocks)
        done = job.on_main(lambda: {number for number, file in enumerate(files) if is_complete(file)})
        own = [file for number, file in enumerate(files) if number not in done][job.rank :: job.world_size]

        def save(blocks: Sequence[T], advance: Advance) -> Generator[None, None, None]:
            with closing(work(blocks, advance)) as results:
                yield from map(_save, own, results)

        for _ in run_blocks(job, title, blocks, save, done):
            pass
        return BlockTable(files, job.on_main(lambda: [len(_load(file)) for file in files]))

    def array(self, name: str, title: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Compute an array on rank 0. All ranks map it into memory, so those of a node share its pages."""
        return next(self.table(name, title, [None], lambda _: compute()).blocks())

    def is_finished(self, name: str, blocks: Sequence[object]) -> bool:
        """Return whether all blocks of a table are on disk. All ranks call it."""
        return self.job.on_main(lambda: all(map(is_complete, self._files(name, blocks))))

    def _files(self, name: str, blocks: Sequence[object]) -> list[Path]:
        return [self.folder / name / f"{number:06}.npy" for number in range(len(blocks))]


def even_blocks(count: int, smallest: int, multiple: int = 1) -> list[range]:
    """Cut `count` items into about 256 blocks. Stored work depends on the sizes, so they must not change."""
    return ranges(count, min(max(count // USUAL_BLOCKS // multiple * multiple, smallest), LARGEST_BLOCK))


def ranges(count: int, size: int) -> list[range]:
    """Cut `count` items into blocks of `size`. There is at least one, so that an empty table has a type."""
    edges = [*range(0, max(count, 1), size), count]
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def _size(blocks: Sequence[object]) -> int:
    return sum(len(block) if isinstance(block, range) else 1 for block in blocks)


def _save(file: Path, rows: np.ndarray) -> None:
    with atomic(file) as draft:
        np.save(draft, rows)
    note_progress()


def is_complete(file: Path) -> bool:
    try:
        np.load(file, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return False
    return True


def _load(file: Path) -> np.ndarray:
    """Map a block into memory. On a network file system, another node's file can take a while to appear."""

    def attempt() -> np.ndarray:
        try:
            return np.asarray(np.load(file, mmap_mode="c"))
        except OSError as error:
            raise_if_outage(file, error, was_there=True)
            raise

    return Patience().retry_on_outage(attempt)
