"""The cosines of all pairs of two sets of unit embeddings, computed one tile at a time."""

import math
from collections.abc import Iterator
from functools import cached_property

from ..runtime.job import Job
from ..runtime.progress import progress
from .arrays import Array, Arrays, TorchArrays

GROUP = 32  # scores that share one maximum, which is all that is read of most of them
MOST_ROWS_AND_COLUMNS = {"cpu": (1024, 4096), "cuda": (4096, 32768)}
MOST_SCORES_IN_NUMPY = 1 << 24  # so few take less time than importing torch


def arrays_for(scores: int, job: Job) -> Arrays:
    """Choose where to compute so many scores."""
    return (
        Arrays() if job.device.type == "cpu" and scores <= MOST_SCORES_IN_NUMPY else TorchArrays(job.device)
    )


class ScoreTile:
    """The scores of `rows` against `columns`. Masked pairs and any padding are minus infinity."""

    def __init__(self, rows: slice, columns: slice, padded: Array, arrays: Arrays) -> None:
        self.rows, self.columns, self.arrays, self._padded = rows, columns, arrays, padded
        self.scores = padded[:, : columns.stop - columns.start]
        padded[:, self.scores.shape[1] :] = -math.inf

    @property
    def groups(self) -> Array:
        """A padded tile's scores as [row, member, group]."""
        return self._padded.reshape(len(self._padded), GROUP, -1)

    @cached_property
    def maxima(self) -> Array:
        """The largest score of each group. Read it only once the scores are masked."""
        return self.arrays.xp.amax(self.groups, 1)


def score_tiles(
    left: Array,
    right: Array,
    shape: tuple[int, int],
    arrays: Arrays,
    *,
    diagonal: int | None = None,
    share: slice = slice(None),
    padded: bool = False,
) -> Iterator[ScoreTile]:
    """Yield the float32 product of `left` and `right` in tiles of at most `shape`, which reuse one buffer.

    Args:
        diagonal: `left` is the rows of `right` from this one on. Tiles below the diagonal are left out.
        share: which of the blocks of columns to compute.
        padded: every product has exactly `shape`.
    """
    (height, width), float32 = shape, arrays.xp.float32
    left, buffer = arrays.put(left, float32), arrays.zeros(height * width, float32)
    pads = [arrays.zeros((size, left.shape[1]), float32) for size in shape if padded]

    def block(values: Array, side: int) -> Array:
        if not padded:
            return arrays.put(values, float32)
        pads[side][: len(values)] = arrays.put(values)
        return pads[side]

    for columns in _cut(diagonal or 0, len(right), width)[share]:
        second = block(right[columns], 1)
        needed = len(left) if diagonal is None else min(len(left), columns.stop - diagonal)
        for rows in _cut(0, needed, height):
            first = block(left[rows], 0)
            scores = buffer[: len(first) * len(second)].reshape(len(first), -1)
            arrays.matmul(first, second.T, scores)
            yield ScoreTile(rows, columns, scores[: rows.stop - rows.start], arrays)


class Scorer:
    """Shares an evaluation's tiles among the ranks.

    Every product has one shape, so that equal embeddings get equal scores at any position. BLAS sums in
    a different order for each shape, and rounding would otherwise decide ties.
    """

    def __init__(self, rows: int, columns: int, job: Job) -> None:
        most_rows, most_columns = MOST_ROWS_AND_COLUMNS[job.device.type]
        self.job, self.arrays = job, arrays_for(max(rows, columns) ** 2, job)
        # Square tiles leave out most of what lies below the diagonal.
        if not isinstance(self.arrays, TorchArrays):
            most_columns = min(most_rows, most_columns)
        self.shape = _even_part(rows, most_rows), _even_part(columns, most_columns)

    def tiles(
        self, left: Array, right: Array, *, upper: bool = False, show: bool = True
    ) -> Iterator[ScoreTile]:
        """Yield this rank's tiles. `upper` leaves out those below the diagonal."""
        share = slice(self.job.rank, None, self.job.world_size)
        blocks, diagonal = len(range(0, len(right), self.shape[1])[share]), 0 if upper else None
        with progress("Scoring", blocks, show=show and self.job.is_main) as advance:
            for tile in score_tiles(
                left, right, self.shape, self.arrays, diagonal=diagonal, share=share, padded=True
            ):
                yield tile
                advance(tile.rows.stop == (tile.columns.stop if upper else len(left)))


def _even_part(size: int, most: int) -> int:
    """Return the size of equal parts, so that the last is hardly padded."""
    parts = max(1, math.ceil(size / most))
    return max(1, math.ceil(size / parts / (2 * GROUP))) * 2 * GROUP


def _cut(start: int, stop: int, part: int) -> list[slice]:
    return [slice(at, min(at + part, stop)) for at in range(start, stop, part)]
