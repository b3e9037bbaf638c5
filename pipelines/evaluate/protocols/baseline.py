"""`--baseline`: a model against an older one, on the same pairs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...metrics.intervals import Errors
from ...metrics.paired import Difference, Estimate, leave_one_out
from ...metrics.roc import needed_for, resolves, usual_far
from ...metrics.tiles import Scorer
from ...metrics.verification import fold_margins
from ...report.results import Comparison, WorstPair
from ...runtime.errors import InputError
from ...runtime.job import Job
from .verify import EmbeddedFaces

SHOWN = 6  # pairs of each kind that got worse
SLOPE_SPAN = 3  # the ROC's slope is read between the FAR divided and multiplied by this


class Changed(NamedTuple):
    """Pairs on which two models decide differently. The last two arrays have a column for new and for old."""

    images: np.ndarray
    same: np.ndarray
    scores: np.ndarray
    margins: np.ndarray
    """How far each score is above its threshold."""

    def take(self, rows: np.ndarray) -> "Changed":
        return Changed(*(array[rows] for array in self))

    @property
    def got_worse(self) -> np.ndarray:
        return (self.margins[:, 0] > 0) != self.same

    def worst(self) -> "Changed":
        """Return those of each kind that got worse and whose margin moved most."""
        order = np.lexsort((*self.images.T, -np.abs(np.subtract(*self.margins.T))))
        order = order[self.got_worse[order]]
        return self.take(np.concatenate([order[self.same[order] == kind][:SHOWN] for kind in (True, False)]))

    @classmethod
    def joined(cls, parts: Iterable["Changed"]) -> "Changed":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


Describe = Callable[[np.ndarray, bool, float], WorstPair]
"""Names a pair, given its two images, whether they show one person, and its score."""


def compare_all_pairs(
    new: EmbeddedFaces,
    old: EmbeddedFaces,
    people: np.ndarray,
    far: float | None,
    groups: Mapping[str, np.ndarray],
    describe: Describe,
    job: Job,
) -> Comparison:
    """Compare two models' TAR over all pairs, each at its own threshold for `far`.

    `people` numbers each image's person, and `groups` lists each group's images. A face that only one
    model has counts against the other, which rejects all its genuine pairs. The default rate is one
    that the faces of both resolve.
    """
    found = np.union1d(new.images, old.images)
    scorer = Scorer(len(found), len(found), job)
    far = far or usual_far(min(_impostor_pairs(people[faces.images]) for faces in (new, old)))
    models = [_AtThreshold(faces, people, far, scorer) for faces in (new, old)]

    def difference(images: np.ndarray) -> Difference | None:
        sizes = np.bincount(people[images], minlength=people.max() + 1)
        genuine = sizes * (sizes - 1) // 2
        return Difference.between(*(each.tar(images, genuine) for each in models)) if genuine.any() else None

    overall = difference(found)
    assert overall, "verification has required a genuine pair"
    by_group = {
        name: each for name, rows in groups.items() if (each := difference(np.intersect1d(rows, found)))
    }
    changes = _changed_pairs(new, old, people, [each.threshold for each in models], scorer)
    return _comparison("tar", f"TAR at FAR {far:g}", overall, by_group, *changes, describe)


def _impostor_pairs(people: np.ndarray) -> int:
    return (len(people) ** 2 - int(np.square(np.bincount(people)).sum())) // 2


def compare_listed_pairs(
    scores: np.ndarray,
    pairs: np.ndarray,
    same: np.ndarray,
    folds: np.ndarray,
    people: np.ndarray,
    groups: Sequence[str],
    describe: Describe,
) -> Comparison:
    """Compare two models' accuracy on a list, each at its own thresholds for the folds.

    `scores` has a column for new and for old. `people` and `groups` have an entry for each image.
    """
    margins = np.column_stack([fold_margins(each, same, folds) for each in scores.T])
    right = (margins > 0) == same[:, None]
    _, fold_of, sizes = np.unique(folds, return_inverse=True, return_counts=True)
    first, second = people[pairs.T]

    def by_person(values: np.ndarray) -> np.ndarray:
        count = people.max() + 1
        return np.bincount(first, values, count) + np.bincount(second, values * (first != second), count)

    def accuracy(is_right: np.ndarray, chosen: np.ndarray) -> Estimate:
        weights = chosen / sizes[fold_of]  # the accuracy is a mean over folds
        rate, own = np.average(is_right, weights=weights), by_person(weights)
        shifts = leave_one_out(rate, by_person(weights * is_right), own, weights.sum())
        return Estimate(rate, shifts, chosen.sum(), int(np.count_nonzero(own)))

    def difference(chosen: np.ndarray) -> Difference:
        return Difference.between(*(accuracy(each, chosen) for each in right.T))

    sides = np.array(groups)[pairs] if groups else np.full(pairs.shape, "")
    within = {name: (sides == name).all(1) for name in sorted(set(groups) - {""})}
    by_group = {name: difference(chosen) for name, chosen in within.items() if chosen.any()}
    changed = Changed(pairs, same, scores, margins).take(np.not_equal(*right.T))
    overall, counts = difference(np.ones(len(same), bool)), _counts(changed)
    return _comparison("accuracy", "Accuracy", overall, by_group, changed, counts, describe)


class _AtThreshold:
    """One model at its threshold for a FAR, which other people would have set a little differently."""

    def __init__(self, faces: EmbeddedFaces, people: np.ndarray, far: float, scorer: Scorer) -> None:
        self._faces, self._people, self._scorer = faces, people, scorer
        pairs = faces.pairs(scorer, people)
        if not resolves(far, count := pairs.impostor_pairs):
            raise InputError(
                f"--baseline: {count:,} impostor pairs give no threshold for FAR {far:g}, so the models "
                "cannot be compared. Give more people, or a higher --far."
            )
        needed = needed_for(far, count)
        places = np.array([needed, max(1, needed // SLOPE_SPAN), min(count, needed * SLOPE_SPAN)])
        self._thresholds = pairs.distribution((places - 1).tolist()).thresholds
        self.threshold, self._log_span = self._thresholds[0], np.log(places[2] / places[1])
        (accepts, _, _), self._rejects = pairs.outcomes(self._thresholds)
        counts, own = (
            self._spread(faces.images, each) for each in (accepts.errors_by_person, accepts.pairs_by_person)
        )
        self._log_far_shifts = leave_one_out(accepts.count / count, counts, own, count) / far

    def tar(self, images: np.ndarray, genuine: np.ndarray) -> Estimate:
        """Return the TAR among `images`, in which each person has so many `genuine` pairs."""
        own = np.intersect1d(images, self._faces.images)
        if not len(own):
            return Estimate.of(np.zeros_like(genuine), genuine)
        rejects: Sequence[Errors] = self._rejects
        if len(own) < len(self._faces.images):
            rejects = self._faces.pairs(self._scorer, self._people, own).outcomes(self._thresholds)[1]
        at, stricter, looser = rejects
        found = Estimate.of(self._spread(own, at.pairs_by_person - at.errors_by_person), genuine)
        # Without a person the FAR is another, so the threshold moves to restore it, and the TAR follows.
        slope = (stricter.count - looser.count) / found.pairs / self._log_span
        return found._replace(shifts=found.shifts - slope * self._log_far_shifts)

    def _spread(self, images: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Turn counts for the people of `images` into counts for everybody."""
        return np.bincount(np.unique(self._people[images]), counts, self._people.max() + 1)


def _changed_pairs(
    new: EmbeddedFaces, old: EmbeddedFaces, people: np.ndarray, thresholds: Sequence[float], scorer: Scorer
) -> tuple[Changed, np.ndarray]:
    """Return the worst changes among the faces that both models have, and the counts of all changes."""
    images = np.intersect1d(new.images, old.images)
    images, arrays = images[people[images].argsort(kind="stable")], scorer.arrays
    worst = Changed(np.empty((0, 2), int), np.empty(0, bool), np.empty((0, 2)), np.empty((0, 2)))
    counts = np.zeros(2, int)
    now = scorer.tiles(*new.of(images), upper=True)
    before = scorer.tiles(*old.of(images), upper=True, show=False)
    for tiles in zip(now, before, strict=True):
        places = arrays.xp.where((tiles[0].scores > thresholds[0]) != (tiles[1].scores > thresholds[1]))
        scores = np.column_stack([arrays.fetch(tile.scores[places]) for tile in tiles]).astype(float)
        rows, columns = (
            arrays.fetch(places[0]) + tiles[0].rows.start,
            arrays.fetch(places[1]) + tiles[0].columns.start,
        )
        pairs = np.column_stack([images[rows], images[columns]])
        changed = Changed(pairs, np.equal(*people[pairs.T]), scores, scores - thresholds).take(rows < columns)
        worst, counts = Changed.joined([worst, changed]).worst(), counts + _counts(changed)
    return Changed.joined(scorer.job.gather(worst)), np.sum(scorer.job.gather(counts), axis=0)


def _counts(changed: Changed) -> np.ndarray:
    """Count the pairs that got better, and those that got worse."""
    return np.bincount(changed.got_worse, minlength=2)


def _comparison(
    figure: str,
    title: str,
    overall: Difference,
    groups: Mapping[str, Difference],
    changed: Changed,
    counts: np.ndarray,
    describe: Describe,
) -> Comparison:
    worst = [
        describe(images, bool(same), new).model_copy(update={"baseline_score": float(old)})
        for images, same, (new, old), _ in zip(*changed.worst(), strict=True)
    ]
    better, worse = counts.tolist()
    return Comparison(
        figure=figure, title=title, overall=overall, groups=dict(groups),
        got_better=better, got_worse=worse, worst=worst,
    )  # fmt: skip
