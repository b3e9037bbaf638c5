"""Exact thresholds and error counts over all pairs of a set, in memory that does not grow with the pairs.

A threshold is an order statistic of float32 scores. One pass counts the scores by their upper 16 bits, and a
second by their lower 16 bits within the wanted bins, which together are the score itself.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .arrays import Array
from .intervals import Errors
from .roc import BINS
from .tiles import Scorer, ScoreTile

HALF = 1 << 16


class Outcomes(NamedTuple):
    """The errors at each threshold."""

    false_accepts: list[Errors]
    false_rejects: list[Errors]


class Distribution(NamedTuple):
    """The scores at the ranks that were asked for, and the histograms of all scores."""

    thresholds: list[float]
    genuine: np.ndarray
    """A histogram from -1 to 1."""
    impostor: np.ndarray


class AllPairs:
    """Thresholds and errors over all unordered pairs.

    A pair's score is of the earlier image's query and the later one's gallery embedding.

    `people` must be in ascending order. All ranks make the same calls.
    """

    def __init__(self, scorer: Scorer, queries: np.ndarray, gallery: np.ndarray, people: np.ndarray) -> None:
        self._scorer, self._arrays, self._queries, self._gallery = scorer, scorer.arrays, queries, gallery
        _, numbers, sizes = np.unique(people, return_inverse=True, return_counts=True)
        self._people, self._ends = self._arrays.put(numbers), np.cumsum(sizes)[numbers]
        self._genuine, self._impostors = sizes * (sizes - 1) // 2, sizes * (len(people) - sizes)
        self.genuine_pairs, self.impostor_pairs = int(self._genuine.sum()), int(self._impostors.sum()) // 2

    def distribution(self, ranks: Sequence[int]) -> Distribution:
        """Return the histograms, and the impostor scores at these ranks, where the largest has rank 0."""
        arrays, xp = self._arrays, self._arrays.xp
        upper, genuine = self._counts(HALF), self._counts(BINS)
        for tile, _, scores in self._tiles():
            upper += xp.bincount(_upper_bits(tile).ravel(), minlength=HALF)
            arrays.count(genuine, arrays.put((scores + 1) * (BINS / 2), xp.int64).clip(0, BINS - 1))
        counts, middles = self._summed(upper), _floats_from_bits(np.arange(HALF), HALF // 2)
        places = [_locate(rank, counts, middles) for rank in ranks]

        bins = sorted({high for high, _ in places})
        slot_of, lower = arrays.zeros(HALF, xp.int32) - 1, self._counts(len(bins) * HALF)
        slot_of[bins] = arrays.put(np.arange(len(bins)), xp.int32)
        for tile, _, _ in self._tiles() if bins else ():
            slots = slot_of[_upper_bits(tile)]
            wanted = xp.where(slots >= 0)
            keys = slots[wanted] * HALF + (tile.scores[wanted].view(xp.int32) & HALF - 1)
            lower += xp.bincount(keys, minlength=len(lower))
        within, thresholds = dict(zip(bins, self._summed(lower).reshape(-1, HALF), strict=True)), []
        for high, rank in places:
            values = _floats_from_bits(high, np.arange(HALF))
            thresholds.append(float(values[_locate(rank, within[high], values)[0]]))

        real = np.isfinite(middles)  # masked pairs are minus infinity
        impostor = np.histogram(middles[real].clip(-1, 1), BINS, (-1, 1), weights=counts[real])[0]
        return Distribution(thresholds, self._summed(genuine), impostor)

    def outcomes(self, thresholds: Sequence[float]) -> Outcomes:
        """Count each person's errors at each threshold. A score above a threshold is accepted."""
        arrays, xp = self._arrays, self._arrays.xp
        steps, people, order = len(thresholds) + 1, self._people, np.argsort(thresholds)
        edges = arrays.put(np.sort(thresholds), xp.float32)
        impostors, genuine = (self._counts(len(self._genuine) * steps) for _ in range(2))

        def count(totals: Array, scores: Array, *owners: Array) -> None:
            passed = xp.searchsorted(edges, scores)
            for each in owners:
                arrays.count(totals, each * steps + passed)

        for tile, owners, scores in self._tiles() if thresholds else ():
            rows, columns = xp.where(tile.scores > min(thresholds))
            count(
                impostors, tile.scores[rows, columns], people[tile.rows][rows], people[tile.columns][columns]
            )
            count(genuine, scores, owners)

        def accepted(totals: Array) -> np.ndarray:
            """Return the accepted pairs, with a row for each threshold and a column for each person."""
            reaching = self._summed(totals).reshape(-1, steps).T[::-1].cumsum(0)[::-1]
            return reaching[1:][order.argsort()]

        return Outcomes(
            [Errors(each, self._impostors, 2) for each in accepted(impostors)],
            [Errors(self._genuine - each, self._genuine, 1) for each in accepted(genuine)],
        )

    def _tiles(self) -> Iterator[tuple[ScoreTile, Array, Array]]:
        for tile in self._scorer.tiles(self._queries, self._gallery, upper=True):
            rows, scores = take_genuine(tile, self._ends)
            yield tile, self._people[rows], scores

    def _counts(self, size: int) -> Array:
        return self._arrays.zeros(size, self._arrays.xp.int64)

    def _summed(self, counts: Array) -> np.ndarray:
        return self._arrays.sum_over_ranks(counts, self._scorer.job)


def take_genuine(tile: ScoreTile, ends: np.ndarray) -> tuple[Array, Array]:
    """Return the rows and scores of a tile's genuine pairs. It masks them, and all on or below the diagonal.

    Each person's images are together, and `ends` has for each row where its person's end.
    """
    arrays, first = tile.arrays, tile.columns.start
    stop = max(first, min(int(ends[tile.rows.stop - 1]), tile.columns.stop))
    near, columns = tile.scores[:, : stop - first], arrays.put(np.arange(first, stop))
    rows = arrays.put(np.arange(tile.rows.start, tile.rows.stop))
    no_impostor = columns < arrays.put(ends[tile.rows, None])
    places = arrays.xp.where(no_impostor & (columns > rows[:, None]))
    genuine = near[places]
    near[no_impostor] = -math.inf
    return rows[places[0]], genuine


def _upper_bits(tile: ScoreTile) -> Array:
    bits = tile.scores.view(tile.arrays.xp.int32) >> 16
    bits &= HALF - 1
    return bits


def _floats_from_bits(upper: np.ndarray | int, lower: np.ndarray | int) -> np.ndarray:
    values = np.asarray(upper * HALF + lower, np.uint32).view(np.float32)
    return np.where(np.isnan(values), np.float32(-np.inf), values)


def _locate(rank: int, counts: np.ndarray, values: np.ndarray) -> tuple[int, int]:
    """Return the bin that holds a rank, and the rank within it."""
    order = np.argsort(-values, kind="stable")
    reached = counts[order].cumsum()
    at = int(np.searchsorted(reached, rank, side="right"))
    return int(order[at]), rank - int(reached[at] - counts[order[at]])
