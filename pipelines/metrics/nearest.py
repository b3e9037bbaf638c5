"""Exact nearest neighbours by cosine, for galleries and for cleaning."""

import math

import numpy as np

from .arrays import Array, Arrays
from .tiles import ScoreTile, score_tiles

NEIGHBOUR = np.dtype([("index", "<i4"), ("score", "<f4")])
MOST_ROWS_AND_SCORES = {"cpu": (512, 1 << 20), "cuda": (8192, 1 << 28)}  # a CPU's tile stays in its cache


def nearest(
    queries: np.ndarray,
    vectors: Array,
    arrays: Arrays | None = None,
    *,
    keep: int = 1,
    floor: float = -math.inf,
    diagonal: int | None = None,
    people: tuple[np.ndarray, np.ndarray] | None = None,
) -> np.ndarray:
    """Return each query's `keep` best `NEIGHBOUR`s above `floor`, best first. An empty slot has index -1.

    Args:
        arrays: where to compute. By default in NumPy, where the first of tied vectors is the nearest.
        diagonal: the queries are `vectors` from this row on, and each meets only later rows.
        people: those of the queries and of the vectors. A query passes over its own person.
    """
    arrays, found = arrays or Arrays(), np.full((len(queries), keep), np.array((-1, floor), NEIGHBOUR))
    most_rows, most_scores = MOST_ROWS_AND_SCORES[arrays.device.type]
    height = max(1, min(len(queries), most_rows))
    shape = height, max(1, min(len(vectors), most_scores // height))
    for tile in score_tiles(queries, vectors, shape, arrays, diagonal=diagonal):
        if diagonal is not None and tile.columns.start < diagonal + tile.rows.stop:
            rows, columns = (
                arrays.put(np.arange(each.start, each.stop)) for each in (tile.rows, tile.columns)
            )
            tile.scores[columns <= diagonal + rows[:, None]] = -math.inf
        if people:
            tile.scores[arrays.put(people[0][tile.rows, None] == people[1][tile.columns])] = -math.inf
        _keep_best(tile, found[tile.rows])
    return found


def _keep_best(tile: ScoreTile, found: np.ndarray) -> None:
    """Merge a tile into its rows' neighbours. Few rows have a match in it, so this costs about one pass."""
    arrays, keep = tile.arrays, found.shape[1]
    rows = np.flatnonzero(arrays.fetch(arrays.xp.amax(tile.scores, 1)) > found["score"][:, -1])
    if len(rows):
        scores, columns = arrays.largest(tile.scores[arrays.put(rows)], min(keep, tile.scores.shape[1]))
        new = np.empty(scores.shape, NEIGHBOUR)
        new["index"], new["score"] = arrays.fetch(columns) + tile.columns.start, arrays.fetch(scores)
        both = np.concatenate([found[rows], new], axis=1)
        found[rows] = np.take_along_axis(both, np.argsort(-both["score"], kind="stable")[:, :keep], 1)
