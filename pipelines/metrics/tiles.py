"""Cosine similarities of two sets of unit embeddings, computed in tiles, and their top-k selection."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..runtime.hardware.precision import full_precision
from ..runtime.job import Job
from ..runtime.progress import progress
from .roc import BINS, Impostors

Embeddings = np.ndarray | Tensor

GROUP = 32  # scores that share one maximum, which is all that is read of most of them
MOST_ROWS_AND_COLUMNS = {"cpu": (1024, 4096), "cuda": (4096, 32768)}
HISTOGRAM_SAMPLES = 1 << 21


class ScoreTile:
    """Scores of `rows` against `columns`. Masked pairs and the padding are minus infinity."""

    def __init__(self, rows: slice, columns: slice, padded: Tensor) -> None:
        self.rows, self.columns = rows, columns
        self.scores = padded[:, : columns.stop - columns.start]
        self.groups = padded.unflatten(1, (GROUP, -1))
        padded[:, self.scores.shape[1] :] = -math.inf

    @cached_property
    def maxima(self) -> Tensor:
        """The largest score of each group. Read it only once the scores are masked."""
        return self.groups.amax(1)


class Scorer:
    """Every product has one shape, so that equal embeddings get equal scores at any position.

    BLAS sums in a different order for each shape, and rounding would then decide ties.
    """

    def __init__(self, rows: int, columns: int, job: Job) -> None:
        self.job = job
        self.shape = tuple(map(_even_part, (rows, columns), MOST_ROWS_AND_COLUMNS[job.device.type]))

    def tiles(self, left: Embeddings, right: Embeddings, *, upper: bool = False) -> Iterator[ScoreTile]:
        """This rank's tiles, which reuse one buffer. `upper` leaves out those below the diagonal."""
        (height, width), job = self.shape, self.job
        left, right = torch.as_tensor(left).to(job.device), torch.as_tensor(right)
        first, second = (left.new_zeros(size, left.shape[1]) for size in self.shape)
        scores, blocks = left.new_empty(height, width), _cut(len(right), width)[job.rank :: job.world_size]
        with progress("Scoring", len(blocks), show=job.is_main) as advance:
            for columns in blocks:
                second[: columns.stop - columns.start] = right[columns]
                for rows in _cut(columns.stop if upper else len(left), height):
                    first[: rows.stop - rows.start] = left[rows]
                    with full_precision(job.device):
                        torch.mm(first, second.T, out=scores)
                    yield ScoreTile(rows, columns, scores[: rows.stop - rows.start])
                advance(1)


class TopImpostors:
    """The `keep` largest of `count` impostor scores, exactly, and the histogram of a sample of them."""

    def __init__(self, keep: int, count: int, job: Job) -> None:
        self._keep, self._count, self._job = keep, count, job
        self._held = [torch.empty(0, device=job.device)]
        self._size, self._floor, self._dropped_at_floor = 0, -2.0, 0
        self._histogram = torch.zeros(BINS, dtype=torch.float64, device=job.device)
        self._stride = count // HISTOGRAM_SAMPLES | 1

    def add(self, tile: ScoreTile) -> None:
        self._histogram += tile.scores[:, :: self._stride].mul(1 - 1e-5).histc(BINS, -1, 1)
        if tile.maxima.numel() > self._keep:  # one tile can show how high the floor is at least
            self._raise_floor_by(tile.maxima)
        rows, groups = (tile.maxima >= self._floor).nonzero().T
        for part in zip(rows.split(1 << 17), groups.split(1 << 17), strict=True):
            near = tile.groups[part[0], :, part[1]]
            self._held.append(near[near >= self._floor])
            self._size += len(self._held[-1])
            if self._size > 2 * self._keep:
                self._drop_the_rest()

    def result(self) -> Impostors:
        """Call it on all ranks."""
        self._drop_the_rest()
        own = self._held[0].cpu().numpy(), self._floor, self._dropped_at_floor, self._histogram.cpu().numpy()
        held, floors, dropped, histograms = zip(*self._job.gather(own), strict=True)
        top = np.sort(np.concatenate(held))[::-1]
        top, rest = top[: self._keep], top[self._keep :]
        tied = np.sum(rest == top[-1]) + np.sum(dropped, where=np.equal(floors, top[-1])) if len(top) else 0
        return Impostors(self._count, top, np.sum(histograms, axis=0), int(tied))

    def _raise_floor_by(self, maxima: Tensor) -> None:
        if self._floor == -2:
            self._floor = max(-2.0, maxima.flatten().topk(self._keep, sorted=False).values.min().item())

    def _drop_the_rest(self) -> None:
        held = torch.cat(self._held)
        if len(held) > self._keep:
            top = held.topk(self._keep, sorted=False).values
            floor, before = top.min().item(), self._floor
            dropped = int((held == floor).sum() - (top == floor).sum())
            self._dropped_at_floor = dropped + self._dropped_at_floor * (floor == before)
            held, self._floor = top, floor
        self._held, self._size = [held], len(held)


class TopPerRow:
    """The `keep` largest scores of each row."""

    def __init__(self, rows: int, keep: int, job: Job) -> None:
        self._job, self._best = job, torch.full((rows, keep), -math.inf, device=job.device)

    def add(self, tile: ScoreTile) -> None:
        best = self._best[tile.rows]
        keep = best.shape[1]
        # A row's largest scores lie in its groups with the largest maxima.
        if needed := min(keep, int((tile.maxima > best.amin(1, keepdim=True)).sum(1).max())):
            groups = tile.maxima.topk(needed, sorted=False).indices
            near = tile.groups.gather(2, groups[:, None].expand(-1, GROUP, -1)).flatten(1)
            best.copy_(torch.cat([best, near], dim=1).topk(keep, sorted=False).values)

    def result(self) -> np.ndarray:
        """The scores in descending order. Call it on all ranks."""
        joined = np.concatenate(self._job.gather(self._best.cpu().numpy()), axis=1)
        return np.sort(joined, axis=1)[:, ::-1][:, : self._best.shape[1]]


def _even_part(size: int, most: int) -> int:
    """The size of equal parts, so that the last is hardly padded."""
    parts = max(1, math.ceil(size / most))
    return max(1, math.ceil(size / parts / (2 * GROUP))) * 2 * GROUP


def _cut(size: int, part: int) -> list[slice]:
    return [slice(start, min(start + part, size)) for start in range(0, size, part)]
