"""Exact nearest-neighbour search: the matrix product, in tiles."""

import numpy as np

TILE_SCORES, MOST_QUERIES = 1 << 22, 1024


def nearest(
    queries: np.ndarray, faces: np.ndarray, unlike: tuple[np.ndarray, np.ndarray] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's highest cosine, and the first face that has it.

    `unlike` has the people of the queries and of the faces. A query then passes over its own person.
    """
    best, where = np.full(len(queries), -np.inf, np.float32), np.zeros(len(queries), np.int64)
    for first in range(0, len(queries), MOST_QUERIES):
        own = slice(first, first + MOST_QUERIES)
        block, step = queries[own], TILE_SCORES // len(queries[own])
        for start in range(0, len(faces), step):
            scores = block @ faces[start : start + step].T
            if unlike:
                scores[unlike[0][own, None] == unlike[1][start : start + step]] = -np.inf
            columns = scores.argmax(1)
            top = scores[np.arange(len(block)), columns]
            better = top > best[own]
            best[own][better], where[own][better] = top[better], start + columns[better]
    return best, where
