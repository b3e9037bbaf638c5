"""Pair verification as LFW defines it and insightface computes it."""

from dataclasses import dataclass

import numpy as np

from .roc import OperatingPoint, roc, tar_at_far

FOLDS = 10
THRESHOLDS = np.arange(400) / 100  # on the squared distance of unit embeddings, 2 - 2 cos
FARS = (1e-1, 1e-2, 1e-3, 1e-4)


@dataclass(frozen=True)
class Verification:
    accuracy: float
    """The mean over the folds, each evaluated at the threshold that is best on the others."""
    accuracy_std: float
    """The standard deviation over the folds, with their number as its divisor."""
    threshold: float
    """The mean of the folds' thresholds, as the cosine above which two faces count as one person."""
    auc: float
    eer: float
    tar_at_far: tuple[OperatingPoint, ...]
    genuine_pairs: int
    impostor_pairs: int
    flip: bool
    """Whether each embedding is the sum of an image's and its mirror's."""


def verify_cosines(cosines: np.ndarray, same: np.ndarray, folds: np.ndarray, *, flip: bool) -> Verification:
    """Compute every metric of a list of pairs. `folds` holds each pair's fold."""
    accuracies, thresholds = fold_accuracies(_distances(cosines), same, folds)
    genuine, impostor = cosines[same], cosines[~same]
    curve = roc(genuine, impostor)
    return Verification(
        accuracy=float(accuracies.mean()),
        accuracy_std=float(accuracies.std()),
        threshold=float(1 - thresholds.mean() / 2),
        auc=curve.auc,
        eer=curve.eer,
        tar_at_far=tuple(tar_at_far(genuine, impostor, far) for far in FARS),
        genuine_pairs=len(genuine),
        impostor_pairs=len(impostor),
        flip=flip,
    )


def fold_margins(cosines: np.ndarray, same: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return how far each cosine is above the threshold of its fold. A positive margin is accepted."""
    thresholds = fold_accuracies(distances := _distances(cosines), same, folds)[1]
    return (thresholds[np.unique(folds, return_inverse=True)[1]] - distances) / 2


def _distances(cosines: np.ndarray) -> np.ndarray:
    return np.maximum(2 - 2 * cosines, 0)  # one below 0 from rounding would pass the first threshold


def fold_accuracies(
    distances: np.ndarray, same: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each fold's accuracy and threshold.

    That is the smallest of those that do best on the other folds.
    """
    numbers, sizes = np.unique(folds, return_counts=True)

    def accepted(pairs: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.sort(distances[pairs]), THRESHOLDS)

    members = (folds == number for number in numbers)
    hits = np.stack(
        [accepted(each & same) + (each & ~same).sum() - accepted(each & ~same) for each in members]
    )
    best = (hits.sum(axis=0) - hits).argmax(axis=1)
    return hits[np.arange(len(hits)), best] / sizes, THRESHOLDS[best]


def consecutive_folds(pairs: int, folds: int = FOLDS) -> np.ndarray:
    """Return each pair's fold. If the count does not divide, the first folds get one pair more."""
    numbers = np.arange(folds)
    return np.repeat(numbers, pairs // folds + (numbers < pairs % folds))


def balanced_folds(same: np.ndarray, folds: int = FOLDS) -> np.ndarray:
    """Return each pair's fold. Fold k is the k-th part of the genuine pairs and of the impostor pairs."""
    numbers = np.empty(len(same), dtype=np.int64)
    for kind in (same, ~same):
        numbers[kind] = consecutive_folds(int(kind.sum()), folds)
    return numbers


def one_sided_folds(same: np.ndarray, folds: np.ndarray) -> int:
    """Count the folds that lack genuine or impostor pairs, as those of a list sorted by label do."""
    return len(np.setxor1d(folds[same], folds[~same]))
