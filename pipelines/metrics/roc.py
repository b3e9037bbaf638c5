"""The ROC of genuine and impostor scores, and the figures read from it. Tied scores are never split."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, Self

import numpy as np

from .intervals import Interval

BINS = 100  # of a histogram over the cosines from -1 to 1
USUAL_FAR = 1e-3
MOST_KEPT = 1 << 21  # impostor scores, for rates that a protocol does not ask for by name

Rule = Literal["default", "blufr", "nearest"]


@dataclass(frozen=True)
class Roc:
    """The figures of a ROC curve that has one point for each distinct score."""

    auc: float
    eer: float
    """The FAR at which its straight segments cross FAR = 1 - TAR."""


@dataclass(frozen=True)
class OperatingPoint:
    """A threshold and the rates that it gives.

    Scores above `threshold` are accepted; by the rules `blufr` and `nearest`, also those equal to it.

    With too few impostors to resolve `far`, the rest is None.
    """

    far: float
    tar: float | None = None
    threshold: float | None = None
    achieved_far: float | None = None
    tar_interval: Interval | None = None
    """The 95% confidence interval of what `threshold` gives on other people like these."""
    far_interval: Interval | None = None


@dataclass(frozen=True)
class Impostors:
    """A summary of `count` impostor scores that is enough to set thresholds."""

    count: int
    top: np.ndarray
    """The largest, in descending order."""
    histogram: np.ndarray
    ties_with_last: int = 0
    """How many scores outside `top` equal its last one."""

    @classmethod
    def of(cls, scores: np.ndarray) -> Self:
        return cls(len(scores), np.sort(scores)[::-1], histogram(scores))

    def at(self, rank: int) -> float:
        """Return the score at a zero-based rank, counted from the largest."""
        return float(self.top[rank]) if rank < len(self.top) else -np.inf

    def above(self, score: float) -> int:
        return len(self.top) - int(np.searchsorted(self.top[::-1], self.top.dtype.type(score), side="right"))

    def reaching(self, score: float) -> int:
        below = int(np.searchsorted(self.top[::-1], self.top.dtype.type(score)))
        return len(self.top) - below + (0 if below else self.ties_with_last)


def roc(genuine: np.ndarray, impostor: np.ndarray) -> Roc:
    _require_scores(genuine, impostor)
    thresholds = np.unique(np.concatenate([genuine, impostor]))[::-1]

    def accepted(scores: np.ndarray) -> np.ndarray:
        counts = len(scores) - np.searchsorted(np.sort(scores), thresholds)
        return np.concatenate([[0], counts]) / len(scores)

    far, tar = accepted(impostor), accepted(genuine)  # their sum rises at every point
    return Roc(auc=float(np.trapezoid(tar, far)), eer=float(np.interp(1, far + tar, far)))


def tar_at_far(
    genuine: np.ndarray, impostor: np.ndarray, far: float, rule: Rule = "default"
) -> OperatingPoint:
    _require_scores(genuine, impostor)
    return operating_point(genuine, Impostors.of(impostor), far, rule)


def operating_point(
    genuine: np.ndarray, impostors: Impostors, far: float, rule: Rule = "default"
) -> OperatingPoint:
    """Return the threshold for a false-accept rate, and its TAR.

    No rule interpolates. `impostors.top` needs `needed_for(far)` scores, or all of them for `nearest`.

    - default: the best TAR whose FAR does not exceed `far`.
    - blufr: the threshold is the k-th largest impostor, with k rounded to the nearest.
    - nearest: the point of the ROC whose FAR is closest, as in insightface's IJB figures.
    """
    wanted = _share_of(far, impostors.count)
    if wanted < 1:
        return OperatingPoint(far)
    threshold = impostors.at(int(wanted))
    if rule == "default":
        accepted = genuine > threshold
        return OperatingPoint(
            far, float(accepted.mean()), threshold, impostors.above(threshold) / impostors.count
        )
    if rule == "blufr":
        rank = int(wanted + Fraction(1, 2))
        threshold = impostors.at(rank - 1) if rank < impostors.count else -np.inf
    else:
        fewer, more = impostors.above(threshold), impostors.reaching(threshold)
        passed = fewer if wanted - fewer < more - wanted else more
        # The lowest score that lets no further impostor pass.
        candidates = np.concatenate([genuine[genuine > impostors.at(passed)], impostors.top[:passed][-1:]])
        threshold = float(candidates.min()) if len(candidates) else float(np.nextafter(impostors.top[0], 2))
    accepted = genuine >= threshold
    return OperatingPoint(
        far, float(accepted.mean()), threshold, impostors.reaching(threshold) / impostors.count
    )


def needed_for(far: float, count: int) -> int:
    """Return how many of the largest impostor scores determine the threshold."""
    return int(_share_of(far, count)) + 1


def powers_of_ten(count: int, lowest: float) -> list[float]:
    """Return FARs from `lowest` up to 0.1, without those that would need more than MOST_KEPT scores."""
    rates = [float(f"1e-{power}") for power in range(round(-np.log10(lowest)), 0, -1)]
    return [far for far in rates if far == lowest or needed_for(far, count) <= MOST_KEPT]


def resolved_rates(count: int) -> list[float]:
    """Return 0.1, 0.05, 0.02, 0.01 and so on, as far down as `count` impostor pairs resolve."""
    rates = [0.1, *(float(f"{digit}e-{power}") for power in range(2, 20) for digit in (5, 2, 1))]
    return [far for far in rates if resolves(far, count)]


def resolves(far: float, count: int) -> bool:
    return _share_of(far, count) >= 1


def usual_far(count: int) -> float:
    """Return 1e-3 or, for a set that cannot resolve it, the lowest rate that it can."""
    return max(USUAL_FAR, min(resolved_rates(count), default=USUAL_FAR))


def histogram(scores: np.ndarray) -> np.ndarray:
    return np.histogram(scores.clip(-1, 1), BINS, (-1, 1))[0]


def _share_of(far: float, count: int) -> Fraction:
    return Fraction(str(far)) * count  # in floating point 0.29 * 100 is under 29


def _require_scores(*kinds: np.ndarray) -> None:
    if not all(len(scores) and np.isfinite(scores).all() for scores in kinds):
        raise ValueError("genuine and impostor scores must both be present and finite")
