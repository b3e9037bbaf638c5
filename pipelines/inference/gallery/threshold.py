"""The threshold of a search. Its false-accept rate is the share of strangers who get a name."""

import math
from dataclasses import dataclass

import numpy as np

from ...metrics.nearest import nearest
from ...models.files.thresholds import HOW_TO_MEASURE
from ..collapse import mean_cosine
from ..face_pipeline import FacePipeline, NoThreshold, require_rate
from .store import Contents

USUAL_RATES = 0.01, 0.02, 0.05  # the first that can be resolved is taken
FEWEST_PEOPLE, MOST_PROBES, SAMPLED_FACES = 10, 2000, 200
SAME_PHOTO, FALSE_ALARMS = 0.999, 0.01  # a cosine; per gallery
GUMBEL_MEDIAN, GUMBEL_IQR = 0.367, 1.573


@dataclass(frozen=True)
class SearchThreshold:
    cosine: float
    far: float | None
    origin: str
    """Where it comes from, in words that follow the rate in a message."""


def impostor_scores(embeddings: np.ndarray, people: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return what enrolled faces would score as strangers, highest first, and each score's two people."""
    probes = np.random.default_rng(0).permutation(len(people))[:MOST_PROBES]
    found = nearest(embeddings[probes], embeddings, people=(people[probes], people))[:, 0]
    scores, rows = found["score"], found["index"]
    order = np.argsort(-scores)[: np.isfinite(scores).sum()]
    return scores[order], np.column_stack([people[probes], people[rows]])[order]


def stranger_cosine(gallery: Contents) -> float:
    """Return the mean cosine between some of the people, or 0 if they are too few to tell."""
    step = len(gallery.people) // SAMPLED_FACES + 1
    rows = gallery.embeddings[::step][np.unique(gallery.people[::step], return_index=True)[1]]
    return mean_cosine(rows.sum(0), len(rows)) if len(rows) >= FEWEST_PEOPLE else 0.0


def most_for_strangers(gallery: Contents) -> float:
    """Return the impostor score above which a pair is probably one person under two names.

    The scores are maxima, so a Gumbel distribution is fitted. Such pairs hardly move its quartiles.
    """
    if len(gallery.names) < FEWEST_PEOPLE:
        return SAME_PHOTO
    low, median, high = np.quantile(gallery.impostor_scores, [0.25, 0.5, 0.75])
    scale, odds = (high - low) / GUMBEL_IQR, len(gallery.impostor_scores) / FALSE_ALARMS
    return min(float(median + scale * (math.log(odds) - GUMBEL_MEDIAN)), SAME_PHOTO)


def search_threshold(pipeline: FacePipeline, gallery: Contents, far: float | None) -> SearchThreshold:
    require_rate(far)
    faces, probes = len(gallery.people), len(gallery.impostor_scores)
    for rate in [far] if far else USUAL_RATES:
        # A stranger is compared with every face, and the chance of any match is at most the sum of theirs.
        if pipeline.thresholds and (point := pipeline.thresholds.at(rate / faces)):
            origin = f"from the model's threshold for FAR {point.far:g} per pair, and {faces:,} faces"
            return SearchThreshold(point.cosine, rate, origin)
        # A new score exceeds the k-th highest of n with a probability of k / (n + 1). The highest come
        # in twos, from both faces of a pair, so that holds only for an even k.
        if len(gallery.names) >= FEWEST_PEOPLE and (k := 2 * math.floor(rate * (probes + 1) / 2 + 1e-9)):
            origin = f"from the impostor scores of {probes:,} enrolled faces"
            if (cosine := float(gallery.impostor_scores[min(k, probes) - 1])) > most_for_strangers(gallery):
                origin += ". It is too high: `svface enroll` warned of two names that seem to be one person"
            return SearchThreshold(cosine, rate, origin)

    rate = far or USUAL_RATES[0]
    needed = math.ceil(2 / rate) - 1
    more = f", enroll {needed:,} faces of {FEWEST_PEOPLE} people or more" * (needed <= MOST_PROBES)
    raise NoThreshold(
        f"No threshold is known for a false-accept rate of {rate:g} per search among {faces:,} faces. Store "
        f"the model's with {HOW_TO_MEASURE} on at least {faces / rate:,.0f} impostor pairs{more}, or give "
        "--threshold."
    )
