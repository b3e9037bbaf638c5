"""The ROC of genuine and impostor scores, and the figures read from it. Equal scores move together."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np


@dataclass(frozen=True)
class Roc:
    """From (0, 0), one point for each distinct score, in falling order."""

    far: np.ndarray
    tar: np.ndarray

    @property
    def auc(self) -> float:
        return float(np.trapezoid(self.tar, self.far))

    @property
    def eer(self) -> float:
        """The FAR at which the straight segments cross FAR = 1 - TAR."""
        return float(np.interp(1, self.far + self.tar, self.far))  # the sum rises at every point


@dataclass(frozen=True)
class OperatingPoint:
    """Scores above `threshold` are accepted. With too few impostors to resolve `far`, the rest is None."""

    far: float
    tar: float | None = None
    threshold: float | None = None
    achieved_far: float | None = None


def roc(genuine: np.ndarray, impostor: np.ndarray) -> Roc:
    _require_scores(genuine, impostor)
    thresholds = np.unique(np.concatenate([genuine, impostor]))[::-1]

    def accepted(scores: np.ndarray) -> np.ndarray:
        counts = len(scores) - np.searchsorted(np.sort(scores), thresholds)
        return np.concatenate([[0], counts]) / len(scores)

    return Roc(far=accepted(impostor), tar=accepted(genuine))


def tar_at_far(genuine: np.ndarray, impostor: np.ndarray, far: float) -> OperatingPoint:
    """The best TAR whose FAR does not exceed `far`, without interpolation."""
    _require_scores(genuine, impostor)
    allowed = int(Fraction(str(far)) * len(impostor))  # in floating point 0.29 * 100 is under 29
    if allowed < 1:
        return OperatingPoint(far)
    rank = len(impostor) - allowed - 1
    threshold = float(np.partition(impostor, rank)[rank]) if rank >= 0 else -np.inf
    return OperatingPoint(
        far, float(np.mean(genuine > threshold)), threshold, float(np.mean(impostor > threshold))
    )


def _require_scores(*kinds: np.ndarray) -> None:
    if not all(len(scores) and np.isfinite(scores).all() for scores in kinds):
        raise ValueError("genuine and impostor scores must both be present and finite")
