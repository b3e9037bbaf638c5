"""Exact nearest neighbours by cosine, one tile of the score matrix at a time, on the job's device."""

import math

import numpy as np
import torch

from ...runtime.hardware.precision import full_precision

TILES = {"cpu": (512, 2048), "cuda": (8192, 32768)}  # a CPU's stays in its cache
QUERY_BLOCK = 8192
NEIGHBOURS = 4
NEIGHBOUR = np.dtype([("index", "<i4"), ("score", "<f4")])


class NeighbourIndex:
    """Unit vectors, kept in float16. A row of zeros matches nothing."""

    def __init__(self, vectors: np.ndarray, device: torch.device) -> None:
        self._vectors, self._device = torch.from_numpy(vectors).to(device), device
        self._height, self._width = TILES[device.type]

    def nearest(self, queries: np.ndarray, floor: float, first: int | None = None) -> np.ndarray:
        """Each query's best rows above `floor`, the best first. An empty slot has the index -1.

        With `first`, the queries are the gallery's own rows from there on, and each meets only later rows.
        """
        left = torch.from_numpy(queries).to(self._device).float()
        scores = left.new_full((len(left), NEIGHBOURS), max(floor, 1e-6))
        indices = torch.full_like(scores, -1, dtype=torch.int64)
        buffer = left.new_empty(min(self._height, len(left)) * min(self._width, len(self._vectors)))
        with full_precision(self._device):
            for column in range(first or 0, len(self._vectors), self._width):
                right = self._vectors[column : column + self._width].float()
                height = len(left) if first is None else min(len(left), column + len(right) - first)
                for row in range(0, height, self._height):
                    rows = slice(row, min(row + self._height, height))
                    tile = buffer[: (rows.stop - row) * len(right)].view(-1, len(right))
                    torch.mm(left[rows], right.T, out=tile)
                    if first is not None and column < first + rows.stop:
                        earlier = torch.ones_like(tile, dtype=torch.bool).tril_(first + row - column)
                        tile.masked_fill_(earlier, -math.inf)
                    _keep_best(tile, column, scores[rows], indices[rows])
        found = np.empty(scores.shape, NEIGHBOUR)
        found["index"], found["score"] = indices.cpu().numpy(), scores.cpu().numpy()
        return found


def _keep_best(tile: torch.Tensor, column: int, scores: torch.Tensor, indices: torch.Tensor) -> None:
    """Few rows have a match in any one tile, so one pass for the row maxima is nearly all that this costs."""
    rows = (tile.amax(1) > scores[:, -1]).nonzero()[:, 0]
    if len(rows):
        top = tile[rows].topk(min(NEIGHBOURS, tile.shape[1]))
        best = torch.cat([scores[rows], top.values], 1).sort(descending=True, stable=True)
        candidates = torch.cat([indices[rows], top.indices + column], 1)
        scores[rows] = best.values[:, :NEIGHBOURS]
        indices[rows] = candidates.gather(1, best.indices[:, :NEIGHBOURS])
