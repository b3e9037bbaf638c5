"""Verification over all pairs of a labelled set, overall and by group."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...metrics.exhaustive import AllPairs
from ...metrics.groups import Group, Groups
from ...metrics.intervals import Errors
from ...metrics.roc import OperatingPoint, needed_for, resolved_rates, resolves, usual_far
from ...metrics.tiles import Scorer
from ...report.results import Curves, Results
from ...runtime.job import Job


class Members(NamedTuple):
    """A group's images, and how many more of its photos gave no face."""

    rows: np.ndarray
    """Its images' indices."""
    no_face: int | None = None


class EmbeddedFaces(NamedTuple):
    """The unit embeddings of the images in which a model has a usable face."""

    images: np.ndarray
    """Their indices in the set, in ascending order."""
    queries: np.ndarray
    gallery: np.ndarray
    """For each pair's second image. With one model it is `queries`."""

    def of(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the queries and the gallery of some of the images, with no more copies than needed."""
        if np.array_equal(images, self.images):
            return self.queries, self.gallery
        queries = self.queries[rows := np.searchsorted(self.images, images)]
        return queries, queries if self.gallery is self.queries else self.gallery[rows]

    def pairs(self, scorer: Scorer, people: np.ndarray, images: np.ndarray | None = None) -> AllPairs:
        """Return the pairs among some of the images, or all. `people` is of the whole set."""
        images = self.images if images is None else images
        images = images[people[images].argsort(kind="stable")]
        return AllPairs(scorer, *self.of(images), people[images])


def score_all_pairs(
    queries: np.ndarray,
    gallery: np.ndarray,
    people: np.ndarray,
    job: Job,
    far: float | None = None,
    groups: Mapping[str, Members] | None = None,
) -> Results:
    """Score all pairs of unit embeddings, alike on every rank. With one model, `gallery` is `queries`."""
    scorer, faces = (
        Scorer(len(people), len(people), job),
        EmbeddedFaces(np.arange(len(people)), queries, gallery),
    )
    everyone = faces.pairs(scorer, people)
    count, notes = everyone.impostor_pairs, []
    far = far or usual_far(count)
    rates = sorted({*resolved_rates(count), *[far] * resolves(far, count)}, reverse=True)
    found = everyone.distribution([needed_for(rate, count) - 1 for rate in rates])
    points = list(map(_point, rates, found.thresholds, *everyone.outcomes(found.thresholds)))
    chosen = next((point for point in points if point.far == far), OperatingPoint(far))

    by_group = None
    if groups and chosen.threshold is not None:
        rated = {}
        for name, (rows, no_face) in groups.items():
            (accepts,), (rejects,) = faces.pairs(scorer, people, rows).outcomes([chosen.threshold])
            rated[name] = Group.of(accepts, rejects, far, len(rows), no_face)
        by_group = Groups.of(far, chosen.threshold, rated)
    if chosen.threshold is None:
        points.append(chosen)
        lacking = ", and no rates by group" * bool(groups)
        notes.append(
            f"FAR {far:g} needs {1 / far:,.0f} impostor pairs, so there is no threshold for it{lacking}"
        )
    else:
        notes.append(f"Threshold {chosen.threshold:.4f}: a pair with a higher cosine is accepted")
    return Results(
        name="verify",
        figures=vars(chosen) | (by_group.figures if by_group else {"groups": {}}),
        headlines={f"TAR at FAR {far:g}": chosen.tar},
        notes=[*notes, "Brackets hold 95% intervals of what a threshold gives on other people like these"],
        curves=Curves(
            genuine_pairs=everyone.genuine_pairs,
            impostor_pairs=count,
            points=points,
            roc=[(each.achieved_far, each.tar or 0) for each in reversed(points) if each.achieved_far],
            genuine=(found.genuine / everyone.genuine_pairs).tolist(),
            impostor=(found.impostor / count).tolist(),
        ),
        groups=by_group,
    )


def _point(far: float, threshold: float, accepts: Errors, rejects: Errors) -> OperatingPoint:
    low, high = rejects.interval or (0, 1)
    tar = (rejects.pairs - rejects.count) / rejects.pairs
    return OperatingPoint(far, tar, threshold, accepts.rate, (1 - high, 1 - low), accepts.interval)
