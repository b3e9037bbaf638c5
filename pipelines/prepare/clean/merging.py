"""Which labels are one person. Linkage is complete: every two labels of a group must match each other."""

import numpy as np

from .centres import Clusters
from .thresholds import StepThreshold

AGREEMENT = 0.8
"""The share of the cosine expected of one person's two centres that a merge needs."""
CROWD = 3
"""A label with so many near misses is of a kind that the model confuses, as it does infants."""
MERGE = np.dtype([("group", "<i4"), ("other", "<i4"), ("score", "<f4")])
"""`group` is the label that this one joins, or its own. `other` is its match, joined or not, or -1."""


def reliabilities(sizes: np.ndarray, genuine_cosine: float) -> np.ndarray:
    """Return the expected cosine of a centre of so many images with the true centre (Spearman-Brown).

    Centres of many images are precise. A cosine that is high for two single photos then shows relatives.
    """
    return np.sqrt(sizes * genuine_cosine / (1 + (np.maximum(sizes, 1) - 1) * genuine_cosine))


def merge(
    clusters: Clusters,
    neighbours: np.ndarray,
    threshold: StepThreshold,
    genuine_cosine: float,
    precedence: np.ndarray | None = None,
) -> np.ndarray:
    """Return a `MERGE` row for each label, from each centre's nearest later ones.

    The label with the lowest `precedence` names a group, and among equals the largest. A threshold that the
    user gave decides alone.
    """
    seniority = np.lexsort([-clusters.sizes, *([] if precedence is None else [precedence])]).argsort()
    first, slot = np.nonzero(neighbours["index"] >= 0)
    order = np.argsort(-neighbours["score"][first, slot], kind="stable")
    first, found = first[order], neighbours[first[order], slot[order]]
    second, scores = found["index"], found["score"]
    reliability = reliabilities(clusters.sizes, 0.0 if threshold.given else genuine_cosine)
    is_near = scores < threshold.value
    near_misses = np.bincount(np.concatenate([first[is_near], second[is_near]]), minlength=len(neighbours))
    is_crowded = (near_misses >= CROWD) & (not threshold.given)

    merges = np.zeros(len(neighbours), MERGE)
    group = merges["group"]
    group[:], merges["other"] = np.arange(len(merges)), -1
    members: dict[int, list[int]] = {}
    refused: set[tuple[int, int]] = set()

    def all_match(left: list[int], right: list[int]) -> bool:
        between = clusters.centres[left].astype(np.float32) @ clusters.centres[right].astype(np.float32).T
        needed = np.maximum(threshold.value, AGREEMENT * np.outer(reliability[left], reliability[right]))
        return bool((between >= needed).all())

    for edge in np.flatnonzero(~(is_near | is_crowded[first] | is_crowded[second])):
        ends = int(group[first[edge]]), int(group[second[edge]])
        senior, junior = sorted(ends, key=lambda label: seniority[label])
        if senior == junior or (senior, junior) in refused:
            continue
        if all_match(members.get(senior, [senior]), members.get(junior, [junior])):
            joining = members.pop(junior, [junior])
            members.setdefault(senior, [senior]).extend(joining)
            group[joining] = senior
        else:
            refused.add((senior, junior))

    # Of the pairs that stay apart, the junior label notes its best match, for a person to review.
    is_junior = seniority[second] > seniority[first]
    junior_ends, senior_ends = np.where(is_junior, second, first), np.where(is_junior, first, second)
    apart = np.flatnonzero(group[first] != group[second])
    best = apart[np.unique(junior_ends[apart], return_index=True)[1]]
    merges["other"][junior_ends[best]], merges["score"][junior_ends[best]] = senior_ends[best], scores[best]
    for senior, joined in members.items():
        centres = clusters.centres[joined].astype(np.float32)
        merges["other"][joined[1:]], merges["score"][joined[1:]] = senior, centres[1:] @ centres[0]
    return merges
