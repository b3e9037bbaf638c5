"""The comparisons that protocols are built from. Every rank calls them with the same unit embeddings."""

import math

import numpy as np

from .exhaustive import take_genuine
from .tiles import Scorer
from .top_scores import TopImpostors, TopPerRow


def genuine_count(people: np.ndarray) -> int:
    """Return the number of unordered genuine pairs."""
    return sum(math.comb(count, 2) for count in np.unique(people, return_counts=True)[1].tolist())


def all_pairs(
    scorer: Scorer, embeddings: np.ndarray, people: np.ndarray, impostors: TopImpostors
) -> np.ndarray:
    """Score every unordered pair once: return the genuine scores, and add the others to `impostors`."""
    if (np.diff(people) < 0).any():
        order = people.argsort(kind="stable")
        embeddings, people = embeddings[order], people[order]
    # With each person's images together, a row's impostors start where its person ends.
    ends = np.searchsorted(people, people, side="right")
    genuine = [np.empty(0, np.float32)]
    for tile in scorer.tiles(embeddings, embeddings, upper=True):
        genuine.append(scorer.arrays.fetch(take_genuine(tile, ends)[1]))
        impostors.add(tile)
    return np.concatenate(scorer.job.gather(np.concatenate(genuine)))


def against(
    scorer: Scorer, probes: np.ndarray, distractors: np.ndarray, *collectors: TopPerRow | TopImpostors
) -> None:
    """Score every probe against every distractor, and give the scores to the collectors."""
    for tile in scorer.tiles(probes, distractors):
        for collector in collectors:
            collector.add(tile)


def search(
    scorer: Scorer, probes: np.ndarray, gallery: np.ndarray, mates: np.ndarray, others: TopPerRow
) -> np.ndarray:
    """Return each probe's score with gallery image `mates`, or minus infinity for -1.

    The other scores go to `others`.
    """
    scores = np.full(len(probes), -np.inf, np.float32)
    for tile in scorer.tiles(probes, gallery):
        columns = mates[tile.rows] - tile.columns.start
        rows = np.flatnonzero((columns >= 0) & (columns < tile.scores.shape[1]))
        scores[tile.rows.start + rows] = scorer.arrays.fetch(tile.scores[rows, columns[rows]])
        tile.scores[rows, columns[rows]] = -math.inf
        others.add(tile)
    return np.max(scorer.job.gather(scores), axis=0)


def listed(scorer: Scorer, left: np.ndarray, right: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the scores of [P, 2] indices into `left` and `right`. A matrix product beats gathering rows."""
    height, width = scorer.shape
    across = -(-len(right) // width)
    places = pairs[:, 0] // height * across + pairs[:, 1] // width
    order = places.astype(np.min_scalar_type(places.max())).argsort(kind="stable")
    places, scores = places[order], np.zeros(len(pairs), np.float32)
    for tile in scorer.tiles(left, right):
        place = tile.rows.start // height * across + tile.columns.start // width
        inside = order[slice(*np.searchsorted(places, (place, place + 1)))]
        rows, columns = (pairs[inside] - (tile.rows.start, tile.columns.start)).T
        scores[inside] = scorer.arrays.fetch(tile.scores[rows, columns])
    return np.sum(scorer.job.gather(scores), axis=0)


def cmc(mates: np.ndarray, best_others: np.ndarray) -> list[float]:
    """Return the share of mates at each rank or better, given non-mate scores in descending order.

    Ties lose.
    """
    return (mates[:, None] > best_others).mean(axis=0).tolist()
