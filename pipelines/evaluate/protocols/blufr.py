"""BLUFR (Liao et al. 2014): verification and open-set identification over all of LFW, in ten trials."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...metrics import comparing
from ...metrics.roc import Impostors, needed_for, operating_point
from ...metrics.tiles import Scorer
from ...metrics.top_scores import TopImpostors, TopPerRow
from ...report.results import Curves, Results
from ...runtime.errors import InputError
from ...runtime.job import Job

VERIFICATION_FAR, IDENTIFICATION_FAR = 1e-3, 1e-2
FARS = (1e-6, 1e-5, 1e-4, VERIFICATION_FAR)
RANKS = 100


class BlufrTrial(NamedTuple):
    """One trial's images, as zero-based indices into the list of all."""

    test: np.ndarray
    gallery: np.ndarray
    probes: np.ndarray


@dataclass(frozen=True)
class Blufr:
    names: list[str]
    people: np.ndarray
    trials: list[BlufrTrial]


def read_blufr(file: Path) -> Blufr:
    from scipy.io import loadmat  # slow to import, and the other protocols do without it

    remedy = "Give BLUFR's blufr_lfw_config.mat."
    try:
        with file.open("rb") as opened:
            stored = loadmat(opened)
        files = [str(cell.item()) for cell in stored["imageList"].ravel()]
        people = stored["labels"].ravel().astype(np.int64)
        columns = (stored[key].ravel() for key in ("testIndex", "galIndex", "probIndex"))
        trials = [
            BlufrTrial(*(c.ravel().astype(np.int64) - 1 for c in row)) for row in zip(*columns, strict=True)
        ]
        used = np.concatenate([positions for trial in trials for positions in trial])
    except KeyError as error:
        raise InputError(f"{file}: has no variable {error}. {remedy}") from error
    except Exception as error:  # scipy documents no closed set of errors for damaged files
        raise InputError(f"{file}: cannot be read as a MATLAB file of trials ({error}). {remedy}") from error
    if len(people) != len(files) or used.min() < 0 or used.max() >= len(files):
        raise InputError(f"{file}: its labels or trials do not match its {len(files):,} images. {remedy}")
    for number, (test, gallery, probes) in enumerate(trials, start=1):
        known = np.isin(people[probes], people[gallery])
        if not comparing.genuine_count(people[test]) or known.all() or not known.any():
            raise InputError(f"{file}: trial {number} lacks genuine pairs, known or unknown probes. {remedy}")
    return Blufr([f"{name.rpartition('_')[0]}/{name}" for name in files], people, trials)


def score_blufr(embeddings: np.ndarray, blufr: Blufr, job: Job) -> Results:
    verifications = [_verify(embeddings[t.test], blufr.people[t.test], job) for t in blufr.trials]
    searches = [_identify(embeddings, blufr.people, trial, job) for trial in blufr.trials]
    vr = _over_trials([curves.points[-1].tar for curves in verifications])
    dir_ = _over_trials([rate for rate, _ in searches])
    notes = [
        f"{title}: mean {each['mean']:.4f}, standard deviation {each['std']:.4f}"
        for title, each in (("VR", vr), ("DIR", dir_))
        if each["figure"] is not None
    ]
    return Results(
        name="blufr",
        figures={"accuracy": vr["figure"], "vr": vr, "dir": dir_},
        headlines={"VR at FAR 0.1%": vr["figure"], "DIR at rank 1 and FAR 1%": dir_["figure"]},
        notes=[
            f"Each figure is the mean minus the standard deviation of {len(blufr.trials)} trials",
            *notes,
            "Pair counts, thresholds and curves are the first trial's, by BLUFR's rule",
        ],
        curves=verifications[0],
        cmc=searches[0][1],
    )


def _verify(embeddings: np.ndarray, people: np.ndarray, job: Job) -> Curves:
    count = math.comb(len(people), 2) - comparing.genuine_count(people)
    largest = TopImpostors(needed_for(VERIFICATION_FAR, count), count, job)
    genuine = comparing.all_pairs(Scorer(len(people), len(people), job), embeddings, people, largest)
    impostors = largest.result()
    return Curves.of(genuine, impostors, [operating_point(genuine, impostors, far, "blufr") for far in FARS])


def _identify(
    embeddings: np.ndarray, people: np.ndarray, trial: BlufrTrial, job: Job
) -> tuple[float | None, list[float]]:
    """Return the detection and identification rate, and the CMC of the known probes."""
    _, gallery, probes = trial
    place = {person: at for at, person in enumerate(people[gallery].tolist())}
    mates = np.array([place.get(person, -1) for person in people[probes].tolist()])
    scorer, best = Scorer(len(probes), len(gallery), job), TopPerRow(len(probes), RANKS, job)
    scores = comparing.search(scorer, embeddings[probes], embeddings[gallery], mates, best)
    non_mates, known = best.result(), mates >= 0
    first = np.where(scores > non_mates[:, 0], scores, -np.inf)[known]
    point = operating_point(first, Impostors.of(non_mates[~known, 0]), IDENTIFICATION_FAR, "blufr")
    return point.tar, comparing.cmc(scores[known], non_mates[known])


def _over_trials(rates: list[Any]) -> dict[str, Any]:
    if None in rates:
        return {"figure": None, "mean": None, "std": None, "trials": rates}
    mean, std = float(np.mean(rates)), float(np.std(rates, ddof=1)) if len(rates) > 1 else 0.0
    return {"figure": mean - std, "mean": mean, "std": std, "trials": rates}
