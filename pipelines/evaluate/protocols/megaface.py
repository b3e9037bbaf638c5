"""MegaFace (Kemelmacher-Shlizerman et al. 2016): FaceScrub's probes against up to a million distractors."""

import numpy as np

from ...metrics import comparing
from ...metrics.roc import needed_for, operating_point, powers_of_ten
from ...metrics.tiles import Scorer
from ...metrics.top_scores import TopImpostors, TopPerRow
from ...report.results import Curves, Results
from ...runtime.job import Job

FAR, RANKS, SHOWN_RANKS = 1e-6, 100, (1, 5, 10, 100)


def replace_noise(probes: np.ndarray, people: np.ndarray, noisy: np.ndarray) -> np.ndarray:
    """Replace each probe that shows someone else by the mean direction of its person's clean ones."""
    probes = probes.copy()
    for person in np.unique(people[noisy]):
        total = probes[(people == person) & ~noisy].sum(axis=0, dtype=np.float64)
        probes[(people == person) & noisy] = total / np.linalg.norm(total)
    return probes


def score_megaface(
    probes: np.ndarray, people: np.ndarray, distractors: np.ndarray, job: Job, removed: int = 0
) -> Results:
    """Rank each probe's mates among the distractors. `removed` more are noise: they lose, and still count."""
    count, scorer = len(probes) * (len(distractors) + removed), Scorer(len(probes), len(distractors), job)
    fars = powers_of_ten(count, FAR)[:2]  # a higher rate would cost more time than the products
    best, largest = TopPerRow(len(probes), RANKS, job), TopImpostors(needed_for(fars[-1], count), count, job)
    comparing.against(scorer, probes, distractors, best, largest)
    non_mates, impostors = best.result(), largest.result()

    pairs = _mates(people)
    mates = comparing.listed(scorer, probes, probes, pairs)
    cmc = [float(np.mean(mates > non_mate[pairs[:, 0]])) for non_mate in non_mates.T]
    genuine = mates[pairs[:, 0] < pairs[:, 1]]
    points = [operating_point(genuine, impostors, far) for far in fars]
    return Results(
        name="megaface",
        figures={
            "accuracy": cmc[0], "tar": points[0].tar, "cmc": cmc,
            "probe_pairs": len(pairs), "distractors": len(distractors) + removed,
        },
        headlines={f"Rank {k}": cmc[k - 1] for k in SHOWN_RANKS} | {"TAR at FAR 1e-6": points[0].tar},
        notes=[f"{len(pairs):,} pairs of probe and mate against {len(distractors) + removed:,} distractors"],
        curves=Curves.of(genuine, impostors, points),
        cmc=cmc,
    )  # fmt: skip


def _mates(people: np.ndarray) -> np.ndarray:
    """Return every ordered pair of two images of one person."""
    order = people.argsort(kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(people[order])) + 1)
    return np.concatenate([group[np.argwhere(~np.eye(len(group), dtype=bool))] for group in groups])
