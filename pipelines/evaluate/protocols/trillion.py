"""Two metrics in the style of Trillion Pairs, whose own labels were never public, on a user's lists."""

import math

import numpy as np

from ...metrics import comparing
from ...metrics.roc import Impostors, needed_for, operating_point, powers_of_ten
from ...metrics.tiles import Scorer
from ...metrics.top_scores import TopImpostors, TopPerRow
from ...report.results import Curves, Results
from ...runtime.job import Job

IDENTIFICATION_FAR, VERIFICATION_FAR, RANKS = 1e-3, 1e-9, 20


def score_trillion(labelled: np.ndarray, people: np.ndarray, distractors: np.ndarray, job: Job) -> Results:
    size = len(labelled)
    count = math.comb(size, 2) - comparing.genuine_count(people) + size * len(distractors)
    fars, scorer = powers_of_ten(count, VERIFICATION_FAR), Scorer(size, max(size, len(distractors)), job)
    best, largest = TopPerRow(size, RANKS, job), TopImpostors(needed_for(fars[-1], count), count, job)
    comparing.against(scorer, labelled, distractors, best, largest)
    genuine = comparing.all_pairs(scorer, labelled, people, largest)
    impostors = largest.result()
    points = [operating_point(genuine, impostors, far) for far in fars]
    lowest = next((point for point in points if point.tar is not None), points[0])

    _, firsts, mates = np.unique(people, return_index=True, return_inverse=True)
    queries = np.setdiff1d(np.arange(size), firsts)
    scores = comparing.search(scorer, labelled, labelled[firsts], mates, best)[queries]
    non_mates = best.result()[queries]
    first = np.where(scores > non_mates[:, 0], scores, -np.inf)
    found = operating_point(first, Impostors.of(non_mates[:, 0]), IDENTIFICATION_FAR)
    return Results(
        name="trillion",
        figures={
            "accuracy": found.tar, "identification": found, "verification": lowest,
            "queries": len(queries), "distractors": len(distractors),
        },
        headlines={
            "Identification TPR at FAR 1e-3": found.tar,
            "Verification TPR at FAR 1e-9": points[0].tar,
            f"Verification TPR at FAR 1e{round(math.log10(lowest.far))}": lowest.tar,
        },
        notes=[
            "Trillion-Pairs-style: not comparable with that benchmark's leaderboard",
            f"{len(queries):,} queries against {len(firsts):,} people and {len(distractors):,} distractors",
        ],
        curves=Curves.of(genuine, impostors, points),
        cmc=comparing.cmc(scores, non_mates),
    )  # fmt: skip
