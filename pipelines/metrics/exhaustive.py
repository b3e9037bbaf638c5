"""Exact thresholds and error counts over all pairs of a set, in memory that does not grow with the pairs.

A threshold is an order statistic of float32 scores. One pass counts the scores by their upper 16 bits, and a
second by their lower 16 bits within the wanted bins, which together are the score itself.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .intervals import Errors
from .roc import BINS
from .tiles import Scorer, ScoreTile

HALF = 1 << 16


class Outcomes(NamedTuple):
    """At each threshold."""

    false_accepts: list[Errors]
    false_rejects: list[Errors]


class Distribution(NamedTuple):
    thresholds: list[float]
    genuine: np.ndarray
    """A histogram from -1 to 1."""
    impostor: np.ndarray


class AllPairs:
    """Each unordered pair once, as the earlier image's query against the later one's gallery embedding.

    `people` must be in ascending order. All ranks make the same calls.
    """

    def __init__(self, scorer: Scorer, queries: np.ndarray, gallery: np.ndarray, people: np.ndarray) -> None:
        self._scorer, self._job, self._queries, self._gallery = scorer, scorer.job, queries, gallery
        _, numbers, sizes = np.unique(people, return_inverse=True, return_counts=True)
        self._people, self._ends = torch.from_numpy(numbers).to(self._job.device), np.cumsum(sizes)[numbers]
        self._genuine, self._impostors = sizes * (sizes - 1) // 2, sizes * (len(people) - sizes)
        self.genuine_pairs, self.impostor_pairs = int(self._genuine.sum()), int(self._impostors.sum()) // 2

    def distribution(self, ranks: Sequence[int]) -> Distribution:
        """With the impostor scores at these ranks, counted from 0 for the largest."""
        upper, genuine = self._counts(HALF), self._counts(BINS)
        for tile, _, scores in self._tiles():
            upper += _upper_bits(tile.scores).flatten().bincount(minlength=HALF)
            genuine += ((scores + 1) * (BINS / 2)).long().clamp_(0, BINS - 1).bincount(minlength=BINS)
        counts, middles = self._summed(upper), _floats(np.arange(HALF), HALF // 2)
        places = [_locate(rank, counts, middles) for rank in ranks]

        bins = sorted({high for high, _ in places})
        slot_of, lower = self._counts(HALF, torch.int32) - 1, self._counts(len(bins) * HALF)
        slot_of[bins] = torch.arange(len(bins)).to(slot_of)
        for tile, _, _ in self._tiles() if bins else ():
            slots = slot_of[_upper_bits(tile.scores)]
            wanted = (slots >= 0).nonzero(as_tuple=True)
            keys = slots[wanted] * HALF + (tile.scores[wanted].view(torch.int32) & HALF - 1)
            lower += keys.bincount(minlength=len(lower))
        within, thresholds = dict(zip(bins, self._summed(lower).reshape(-1, HALF), strict=True)), []
        for high, rank in places:
            values = _floats(high, np.arange(HALF))
            thresholds.append(float(values[_locate(rank, within[high], values)[0]]))

        real = np.isfinite(middles)  # masked pairs are minus infinity
        impostor = np.histogram(middles[real].clip(-1, 1), BINS, (-1, 1), weights=counts[real])[0]
        return Distribution(thresholds, self._summed(genuine), impostor)

    def outcomes(self, thresholds: Sequence[float]) -> Outcomes:
        """A score above a threshold is accepted."""
        steps, people, order = len(thresholds) + 1, self._people, np.argsort(thresholds)
        edges = torch.tensor(sorted(thresholds), dtype=torch.float32, device=self._job.device)
        impostors, genuine = (self._counts(len(self._genuine) * steps) for _ in range(2))

        def count(totals: Tensor, scores: Tensor, *owners: Tensor) -> None:
            passed = torch.bucketize(scores, edges)
            for each in owners:
                totals.index_add_(0, each * steps + passed, torch.ones_like(passed))

        for tile, owners, scores in self._tiles() if thresholds else ():
            rows, columns = (tile.scores > min(thresholds)).nonzero(as_tuple=True)
            count(
                impostors, tile.scores[rows, columns], people[tile.rows][rows], people[tile.columns][columns]
            )
            count(genuine, scores, owners)

        def accepted(totals: Tensor) -> np.ndarray:
            """A row for each threshold, and a column for each person."""
            reaching = self._summed(totals).reshape(-1, steps).T[::-1].cumsum(0)[::-1]
            return reaching[1:][order.argsort()]

        return Outcomes(
            [Errors(each, self._impostors, 2) for each in accepted(impostors)],
            [Errors(self._genuine - each, self._genuine, 1) for each in accepted(genuine)],
        )

    def _tiles(self) -> Iterator[tuple[ScoreTile, Tensor, Tensor]]:
        for tile in self._scorer.tiles(self._queries, self._gallery, upper=True):
            rows, scores = take_genuine(tile, self._ends)
            yield tile, self._people[rows], scores

    def _counts(self, size: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self._job.device)

    def _summed(self, counts: Tensor) -> np.ndarray:
        return self._job.sum(counts).cpu().numpy()


def take_genuine(tile: ScoreTile, ends: np.ndarray) -> tuple[Tensor, Tensor]:
    """The rows and scores of a tile's genuine pairs. It masks them, and all on or below the diagonal.

    Each person's images are together, and `ends` has for each row where its person's end.
    """
    device, first = tile.scores.device, tile.columns.start
    stop = max(first, min(int(ends[tile.rows.stop - 1]), tile.columns.stop))
    near, columns = tile.scores[:, : stop - first], torch.arange(first, stop, device=device)
    rows = torch.arange(tile.rows.start, tile.rows.stop, device=device)
    no_impostor = columns < torch.from_numpy(ends[tile.rows, None]).to(device)
    places = (no_impostor & (columns > rows[:, None])).nonzero(as_tuple=True)
    genuine = near[places]
    near.masked_fill_(no_impostor, -math.inf)
    return rows[places[0]], genuine


def _upper_bits(scores: Tensor) -> Tensor:
    return (scores.view(torch.int32) >> 16).bitwise_and_(HALF - 1)


def _floats(upper: np.ndarray | int, lower: np.ndarray | int) -> np.ndarray:
    values = np.asarray(upper * HALF + lower, np.uint32).view(np.float32)
    return np.where(np.isnan(values), np.float32(-np.inf), values)


def _locate(rank: int, counts: np.ndarray, values: np.ndarray) -> tuple[int, int]:
    """The bin that holds a rank, and the rank within it."""
    order = np.argsort(-values, kind="stable")
    reached = counts[order].cumsum()
    at = int(np.searchsorted(reached, rank, side="right"))
    return int(order[at]), rank - int(reached[at] - counts[order[at]])
