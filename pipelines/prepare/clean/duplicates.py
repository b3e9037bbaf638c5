"""Copies and near-copies anywhere in the set, in time that grows with the images and not with their pairs.

Locality-sensitive hashing proposes pairs: each embedding becomes 256 sign bits (SimHash), the images are
sorted by several choices of 32 bits, and neighbours in each order are compared. A pair is a duplicate if
both its embeddings and its thumbnails agree.
"""

import math
import zlib
from collections.abc import Callable

import numpy as np

from ...runtime.blocks import BlockFolder, BlockTable, ranges
from .embeddings import cosines

BITS, ORDERS, WINDOW = 256, 32, 4
SKETCH = np.dtype([("bits", "u1", BITS // 8), ("checksum", "<u4"), ("bytes", "<u4")])
BLOCK = 1 << 16
ROUNDS = 4


def sketch_all(workspace: BlockFolder, table: BlockTable) -> np.ndarray:
    """Return a `SKETCH` of each image: its sign bits, its thumbnail's checksum and its file's size."""

    def sketch(block: range) -> np.ndarray:
        embeddings = table.take(block, "embedding").astype(np.float32)
        planes = np.random.default_rng(0).standard_normal((embeddings.shape[1], BITS), np.float32)
        rows = np.empty(len(block), SKETCH)
        rows["bits"], rows["bytes"] = np.packbits(embeddings @ planes > 0, axis=1), table.take(block, "bytes")
        rows["checksum"] = np.fromiter(map(zlib.crc32, table.take(block, "thumbnail")), np.uint32)
        return rows

    blocks = workspace.table("sketch-blocks", "Hashing", ranges(len(table), BLOCK), sketch)
    return workspace.array("sketches", "Hashing", blocks.whole)


def find_originals(
    workspace: BlockFolder, table: BlockTable, sketches: np.ndarray, threshold: float, correlation: float
) -> np.ndarray:
    """Return for each image the position of the largest file among its copies, or else its own."""
    if threshold > 1:
        return np.arange(len(table), dtype=np.uint32)

    def are_copies(pairs: np.ndarray) -> np.ndarray:
        found = cosines(*(table.take(side, "embedding") for side in pairs.T)) >= threshold
        found[found] = (
            _correlations(*(table.take(side, "thumbnail") for side in pairs[found].T)) >= correlation
        )
        return found

    # Each bit differs with a probability of the angle over pi.
    expected = BITS * math.acos(threshold) / math.pi
    most_bits = expected + 2 * math.sqrt(expected)
    proposed = workspace.table(
        "proposed",
        "Finding duplicates",
        range(ORDERS + 1),
        lambda order: _propose(sketches, order, most_bits),
    )
    candidates = workspace.array("candidates", "Finding duplicates", lambda: _distinct(proposed))

    def confirm(block: range) -> np.ndarray:
        pairs = candidates[block.start : block.stop]
        return pairs[are_copies(pairs)]

    confirmed = workspace.table("confirmed", "Checking duplicates", ranges(len(candidates), BLOCK), confirm)
    return workspace.array(
        "originals", "Grouping duplicates", lambda: _group(confirmed.whole(), sketches["bytes"], are_copies)
    )


def _propose(sketches: np.ndarray, order: int, most_bits: float) -> np.ndarray:
    """Return the pairs that are close in one order of the images, as `first << 32 | second`.

    Order 0 is by the thumbnail's checksum, so it misses no exact copy.
    """
    chosen = np.random.default_rng(order).choice(BITS // 8, 4, replace=False)
    keys = (
        np.ascontiguousarray(sketches["bits"][:, chosen]).view("<u4")[:, 0] if order else sketches["checksum"]
    )
    ranked = np.flatnonzero(sketches["bytes"]).view(np.uint64)
    ranked |= keys[ranked].astype(np.uint64) << 32
    ranked.sort()
    pairs = []
    for block in ranges(len(ranked), BLOCK):
        positions = ranked[block.start : block.stop + WINDOW] & 0xFFFFFFFF
        words = np.ascontiguousarray(sketches.take(positions.view(np.int64))["bits"]).view(np.uint64).T.copy()
        for step in range(1, WINDOW + 1):
            distances = np.bitwise_count(words[:, :-step] ^ words[:, step:]).sum(0, np.uint16)
            near = np.flatnonzero(distances <= most_bits)
            first, second = positions[near], positions[near + step]
            pairs.append(np.minimum(first, second) << 32 | np.maximum(first, second))
    return np.concatenate(pairs)


def _distinct(proposed: BlockTable) -> np.ndarray:
    pairs = np.empty(0, np.uint64)
    for block in proposed.blocks():
        pairs = np.sort(np.concatenate([pairs, block]))
        pairs = pairs[np.diff(pairs, prepend=np.uint64(0)) > 0]
    return np.stack([pairs >> 32, pairs & 0xFFFFFFFF], axis=1).astype(np.uint32)


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return Pearson's correlation of thumbnails, whatever their brightness, contrast and mirroring."""

    def standardised(thumbnails: np.ndarray) -> np.ndarray:
        pixels = thumbnails - thumbnails.mean((1, 2), np.float32, keepdims=True)
        return pixels / np.maximum(np.linalg.norm(pixels, axis=(1, 2), keepdims=True), 1e-6)

    left, right = standardised(first), standardised(second)
    best = np.maximum(*(np.einsum("nij,nij->n", left, side) for side in (right, right[..., ::-1])))
    return np.where((first == second).all((1, 2)), 1, best)  # a flat picture has no correlation


def _group(
    pairs: np.ndarray, sizes: np.ndarray, are_copies: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return each image's original. A copy must match that itself, so video frames do not chain into one."""
    originals = np.arange(len(sizes), dtype=np.uint32)
    for _ in range(ROUNDS):
        if not len(pairs):
            break
        from scipy.sparse import coo_array  # slow to import, and most commands never get here
        from scipy.sparse.csgraph import connected_components

        images, ends = np.unique(pairs, return_inverse=True)
        graph = coo_array((np.ones(len(pairs), bool), tuple(ends.reshape(-1, 2).T)), (len(images),) * 2)
        components = connected_components(graph, directed=False)[1]
        order = np.lexsort((-sizes[images].astype(np.int64), components))
        largest = images[order[np.unique(components[order], return_index=True)[1]]][components]
        links = np.stack([images, largest], axis=1)
        matches = np.concatenate([are_copies(links[at.start : at.stop]) for at in ranges(len(links), BLOCK)])
        originals[images[matches]] = largest[matches]
        pairs = pairs[~matches[ends.reshape(-1, 2)].any(1)]
    return originals
