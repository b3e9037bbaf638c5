"""Collectors of the largest scores in a `Scorer`'s tiles, over all pairs or for each row."""

import numpy as np

from ..runtime.job import Job
from .roc import BINS, Impostors
from .tiles import ScoreTile

HISTOGRAM_SAMPLES = 1 << 21
GROUPS_AT_ONCE = 1 << 17


class TopImpostors:
    """The `keep` largest of `count` impostor scores, exactly, and the histogram of a sample of them."""

    def __init__(self, keep: int, count: int, job: Job) -> None:
        self._keep, self._count, self._job = keep, count, job
        self._held = [np.empty(0, np.float32)]
        self._size, self._floor, self._dropped_at_floor = 0, -2.0, 0
        self._histogram = np.zeros(BINS)
        self._stride = count // HISTOGRAM_SAMPLES | 1

    def add(self, tile: ScoreTile) -> None:
        arrays, maxima = tile.arrays, tile.maxima.reshape(1, -1)
        self._histogram += arrays.histogram(tile.scores[:, :: self._stride])
        if self._floor == -2 and maxima.shape[1] > self._keep:  # the first tile gives a lower bound
            self._floor = max(-2.0, float(arrays.largest(maxima, self._keep)[0].min()))
        rows, groups = arrays.xp.where(tile.maxima >= self._floor)
        for start in range(0, len(rows), GROUPS_AT_ONCE):
            part = slice(start, start + GROUPS_AT_ONCE)
            near = tile.groups[rows[part], :, groups[part]]
            self._held.append(arrays.fetch(near[near >= self._floor]))
            self._size += len(self._held[-1])
            if self._size > 2 * self._keep:
                self._drop_the_rest()

    def result(self) -> Impostors:
        """Join the scores of all ranks, which all call it."""
        self._drop_the_rest()
        own = self._held[0], self._floor, self._dropped_at_floor, self._histogram
        held, floors, dropped, histograms = zip(*self._job.gather(own), strict=True)
        top = np.sort(np.concatenate(held))[::-1]
        top, rest = top[: self._keep], top[self._keep :]
        tied = np.sum(rest == top[-1]) + np.sum(dropped, where=np.equal(floors, top[-1])) if len(top) else 0
        return Impostors(self._count, top, np.sum(histograms, axis=0), int(tied))

    def _drop_the_rest(self) -> None:
        held = np.concatenate(self._held)
        if len(held) > self._keep:
            held.partition(-self._keep)
            held, rest, before = held[-self._keep :], held[: -self._keep], self._floor
            self._floor = float(held[0])
            dropped = int(np.sum(rest == self._floor))
            self._dropped_at_floor = dropped + self._dropped_at_floor * (self._floor == before)
        self._held, self._size = [held], len(held)


class TopPerRow:
    """The `keep` largest scores of each row."""

    def __init__(self, rows: int, keep: int, job: Job) -> None:
        self._job, self._best = job, np.full((rows, keep), -np.inf, np.float32)

    def add(self, tile: ScoreTile) -> None:
        arrays, best = tile.arrays, self._best[tile.rows]
        height, keep = best.shape
        # A row's largest scores lie in its groups with the largest maxima.
        if needed := min(keep, int((tile.maxima > arrays.put(best.min(1, keepdims=True))).sum(1).max())):
            rows, groups = arrays.put(np.arange(height)[:, None]), arrays.largest(tile.maxima, needed)[1]
            near = arrays.fetch(tile.groups[rows, :, groups]).reshape(height, -1)
            best[:] = np.partition(np.concatenate([best, near], axis=1), -keep)[:, -keep:]

    def result(self) -> np.ndarray:
        """Return each row's scores in descending order. All ranks call it."""
        joined = np.concatenate(self._job.gather(self._best), axis=1)
        return np.sort(joined, axis=1)[:, ::-1][:, : self._best.shape[1]]
