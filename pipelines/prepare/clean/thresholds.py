"""Cosine thresholds, and the false-accept rates (FAR) that they stand for, from samples of the data."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ...runtime.blocks import BlockTable
from .embeddings import cosines

SAMPLE, GENUINE_PAIRS, FEWEST_PAIRS = 3000, 20_000, 40
BINS = np.linspace(-1, 1, 101)
TRIM_SIGMAS = 6
TAIL_PAIRS, TAIL_RATES = 300, (1e-3, 0.1)
LOWEST_RATE = 1e-30


@dataclass(frozen=True)
class ImpostorModel:
    """The distribution of cosines between different people, with an exponential tail beyond the sample.

    It is fitted on Fisher's z, the inverse tanh of the cosine, so that no threshold passes 1.
    """

    z: np.ndarray
    log_rates: np.ndarray
    histogram: np.ndarray

    @classmethod
    def fit(cls, scores: np.ndarray) -> Self:
        z = np.sort(_fisher(scores))
        # Label noise puts genuine pairs among these. They lie far above the rest and would pass for its tail.
        low, median, high = np.quantile(z, [0.16, 0.5, 0.84])
        z = z[: np.searchsorted(z, median + TRIM_SIGMAS * (high - low) / 2, side="right")]
        rates = np.geomspace(1, np.clip(TAIL_PAIRS / len(z), *TAIL_RATES), 64)
        quantiles = np.quantile(z, 1 - rates).astype(np.float64)
        scale = max(float(z[z >= quantiles[-1]].mean() - quantiles[-1]), 1e-6)
        last = quantiles[-1] + scale * math.log(rates[-1] / LOWEST_RATE)
        return cls(np.append(quantiles, last), np.log([*rates, LOWEST_RATE]), histogram(scores))

    def threshold(self, far: float) -> float:
        return math.tanh(np.interp(-math.log(far), -self.log_rates, self.z))

    def far(self, threshold: float) -> float:
        return 0.0 if threshold > 1 else math.exp(np.interp(_fisher(threshold), self.z, self.log_rates))


@dataclass(frozen=True)
class StepThreshold:
    """The cosine threshold of one step, which the user gave or which was calibrated."""

    value: float
    far: float | None
    """The share of comparisons between different people that pass it, if that could be estimated."""
    given: bool
    histograms: dict[str, np.ndarray] = field(default_factory=dict, compare=False)
    """Counts in `BINS` by title, for the review page."""

    @classmethod
    def choose(cls, impostors: ImpostorModel | None, given: float | None, calibrated: float) -> Self:
        value = calibrated if given is None else given
        histograms = {"different labels (sample)": impostors.histogram} if impostors else {}
        return cls(value, impostors.far(value) if impostors else None, given is not None, histograms)

    def __str__(self) -> str:
        if self.is_off:
            return "off"
        far = "" if self.far is None else f", an estimated false-accept rate of {self.far:.1e}"
        return f"{self.value:.3f}{far}{' (given)' * self.given}"

    @property
    def is_off(self) -> bool:
        return not -1 < self.value <= 1


@dataclass(frozen=True)
class ModelQuality:
    """How well the model verifies pairs of this data, with the wrong labels discounted."""

    tar: float
    """At the FAR that it was measured for."""
    genuine_cosine: float
    """The median of the accepted pairs."""


def impostors_of(
    first: np.ndarray, first_labels: np.ndarray, second: np.ndarray, second_labels: np.ndarray
) -> ImpostorModel | None:
    """Fit the impostor scores to all pairs of two samples whose labels differ, unless those are too few."""
    scores = first.astype(np.float32) @ second.astype(np.float32).T
    differ = (
        first_labels[:, None] < second_labels if first is second else first_labels[:, None] != second_labels
    )
    return ImpostorModel.fit(scores[differ]) if differ.sum() >= FEWEST_PAIRS else None


def sample(usable: np.ndarray, size: int = SAMPLE) -> np.ndarray:
    """Return a sorted sample of the indices of true entries, the same in every run."""
    indices = np.flatnonzero(usable)
    return np.sort(np.random.default_rng(0).choice(indices, min(size, len(indices)), replace=False))


def same_label_scores(table: BlockTable, labels: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Return the cosines of random images with another of their label."""
    counts = np.bincount(labels)
    first = sample(usable & (counts > 1)[labels], GENUINE_PAIRS)
    start, count = (np.cumsum(counts) - counts)[labels[first]], counts[labels[first]]
    second = start + (first - start + np.random.default_rng(0).integers(1, count)) % count
    first, second = first[usable[second]], second[usable[second]]
    return cosines(table.take(first, "embedding"), table.take(second, "embedding"))


def verification(same_label: np.ndarray, impostors: ImpostorModel, far: float) -> ModelQuality:
    """Estimate the model's quality from pairs within a label, which mix genuine and impostor pairs.

    Hardly any genuine pair scores below the impostors' median, and half of the impostors do. That gives the
    mixture's shares, and so tells a weak model from a good one on noisy labels.
    """
    wrong = min(1.0, 2 * float(np.mean(same_label < impostors.threshold(0.5))))
    accepted = same_label[same_label >= impostors.threshold(far)]
    # With hardly any genuine pairs, the quotient would be noise.
    tar = (len(accepted) / len(same_label) - wrong * far) / max(1 - wrong, 0.05)
    return ModelQuality(min(max(tar, 0.0), 1.0), float(np.median(accepted)) if len(accepted) else 1.0)


def histogram(scores: np.ndarray) -> np.ndarray:
    return np.histogram(np.clip(scores[~np.isnan(scores)], -1, 1), len(BINS) - 1, (-1, 1))[0]


def _fisher(cosine: np.ndarray | float) -> np.ndarray:
    return np.arctanh(np.clip(cosine, -1 + 1e-6, 1 - 1e-6))
