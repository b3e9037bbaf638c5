"""The dominant cluster within each label, how well each image fits it, and its centre."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ...runtime.blocks import BlockFolder, BlockTable

BLOCK = 1 << 15  # images, rounded to whole identities
MOST_SEEDS, REFINEMENTS = 512, 2
FIT = np.dtype([("score", "<f4"), ("is_member", "?")])


class Clusters(NamedTuple):
    """Each label's dominant cluster, and how its images fit that."""

    scores: np.ndarray
    """Each image's cosine with the centre of its label's other members. NaN for a lone image."""
    is_member: np.ndarray
    centres: np.ndarray
    """A unit vector for each label, or zeros where no two of its images agree."""
    sizes: np.ndarray
    """The number of members of each label."""


def find_clusters(
    workspace: BlockFolder,
    table: BlockTable,
    labels: np.ndarray,
    votes: np.ndarray,
    threshold: float,
    link: Callable[[int], float],
) -> Clusters:
    """Find each label's dominant cluster among its images with `votes`.

    `link(n)` is the cosine that links two images in a label of n.
    """
    counts = np.bincount(labels)
    starts = np.concatenate([[0], np.cumsum(counts)])
    edges = np.unique(np.concatenate([[0], labels[::BLOCK], [len(counts)]]))
    blocks = list(itertools.starmap(slice, itertools.pairwise(edges.tolist())))

    def by_size(block: slice) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the numbers, positions and embeddings of all labels of each size."""
        first = starts[block.start]
        embeddings = table.take(range(first, starts[block.stop]), "embedding")
        for count in np.unique(counts[block][counts[block] > 0]):
            batch = block.start + np.flatnonzero(counts[block] == count)
            positions = starts[batch, None] + np.arange(count)
            yield batch, positions, embeddings[positions - first].astype(np.float32)

    def fit(block: slice) -> np.ndarray:
        rows = np.empty(counts[block].sum(), FIT)
        for _, positions, embeddings in by_size(block):
            own = positions - starts[block.start]
            found = dominant_cluster(embeddings, votes[positions], threshold, link(positions.shape[1]))
            rows["score"][own], rows["is_member"][own] = found
        return rows

    fitted = workspace.table("fit-blocks", "Finding outliers", blocks, fit)
    fits = workspace.array("fits", "Finding outliers", fitted.whole)

    def centre(block: slice) -> np.ndarray:
        rows = np.zeros((block.stop - block.start, table.take(range(0), "embedding").shape[1]), np.float16)
        for batch, positions, embeddings in by_size(block):
            totals = _sums(embeddings, fits["is_member"][positions])
            lengths = np.linalg.norm(totals, axis=1, keepdims=True)
            rows[batch - block.start] = totals / np.maximum(lengths, 1e-6)
        return rows

    averaged = workspace.table("centre-blocks", "Averaging identities", blocks, centre)
    centres = workspace.array("centres", "Averaging identities", averaged.whole)
    sizes = np.bincount(labels[fits["is_member"]], minlength=len(counts))
    return Clusters(fits["score"], fits["is_member"], centres, sizes)


def dominant_cluster(
    embeddings: np.ndarray, votes: np.ndarray, threshold: float, link: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's score and membership, for embeddings of the shape [labels, images, dim].

    The cluster grows from the image with the most close neighbours. The label's mean would not do, since it
    belongs to nobody where most images are wrong.
    """
    batch = np.arange(len(votes))
    seeds = np.argsort(~votes, axis=1, kind="stable")  # evenly spread over the images that vote
    if seeds.shape[1] > MOST_SEEDS:
        spread = np.arange(MOST_SEEDS) * np.maximum(votes.sum(1, keepdims=True), MOST_SEEDS) // MOST_SEEDS
        seeds = seeds[batch[:, None], spread]
    candidates, valid = embeddings[batch[:, None], seeds], votes[batch[:, None], seeds]
    gram = candidates @ candidates.swapaxes(1, 2)
    is_linked = (gram >= link) & valid[:, None] & valid[:, :, None] & ~np.eye(gram.shape[1], dtype=bool)
    support = np.where(is_linked, 2 + gram, 0).sum(2)
    has_cluster = ((support.max(1) > 0) | (votes.sum(1) == 1))[:, None]
    seed = seeds[batch, support.argmax(1)]

    core = votes & (_dots(embeddings, embeddings[batch, seed]) >= link)
    core[batch, seed] = votes[batch, seed]
    for _ in range(REFINEMENTS):
        core = votes & ~(_leave_one_out(embeddings, core) < link)
    scores = _leave_one_out(embeddings, np.where(has_cluster, core, votes))
    return scores, votes & has_cluster & ~(scores < threshold)


def _leave_one_out(embeddings: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Return each image's cosine with the sum of the other members, or NaN if there are none."""
    totals = _sums(embeddings, members)
    dots = _dots(embeddings, totals)
    own = members * np.einsum("bnd,bnd->bn", embeddings, embeddings)
    squares = (totals**2).sum(1, keepdims=True) - 2 * members * dots + own
    has_others = members.sum(1, keepdims=True) > members
    return np.where(has_others, np.clip((dots - own) / np.sqrt(np.maximum(squares, 1e-6)), -1, 1), np.nan)


def _sums(embeddings: np.ndarray, members: np.ndarray) -> np.ndarray:
    return (members[:, None].astype(np.float32) @ embeddings)[:, 0]


def _dots(embeddings: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (embeddings @ vectors[..., None])[..., 0]
