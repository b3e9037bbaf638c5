"""The difference between two models on the same people, with its 95% interval and a verdict.

Both models err on much the same people, so the difference is far more certain than either rate.
"""

import math
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from .intervals import Interval, student_quantile


class Estimate(NamedTuple):
    """One model's share of right decisions, with what a jackknife over people needs."""

    rate: float
    shifts: np.ndarray
    """How the rate changes when each person is left out. It is NaN if no pair would be left."""
    pairs: int
    people: int
    """Those who are in one of the pairs."""

    @classmethod
    def of(cls, right: np.ndarray, pairs: np.ndarray) -> Self:
        """Rate pairs that each belong to one person, from each person's counts."""
        rate = right.sum() / (total := int(pairs.sum()))
        return cls(rate, leave_one_out(rate, right, pairs, total), total, int(np.count_nonzero(pairs)))


def leave_one_out(rate: float, counts: np.ndarray, pairs: np.ndarray, total: float) -> np.ndarray:
    """Return how a `rate` over `total` pairs changes without each person's `counts` among their `pairs`."""
    left = np.where(np.isclose(pairs, total, rtol=1e-12, atol=0), np.nan, total - pairs)
    return (rate * pairs - counts) / left


class Difference(BaseModel):
    """A new model's rate against an old one's."""

    new: float
    old: float
    difference: float
    interval: Interval
    verdict: Literal["better", "worse", "same"]
    """`same` means that the interval holds zero, so the pairs show no difference."""

    @classmethod
    def between(cls, new: Estimate, old: Estimate) -> Self:
        difference, reach = new.rate - old.rate, _reach(new.shifts - old.shifts, new.pairs, new.people)
        low, high = max(difference - reach, -1), min(difference + reach, 1)
        verdict: Literal["better", "worse", "same"] = "better" if low > 0 else "worse" if high < 0 else "same"
        return cls(new=new.rate, old=old.rate, difference=difference, interval=(low, high), verdict=verdict)


def _reach(shifts: np.ndarray, pairs: int, people: int) -> float:
    """Return half the width of the interval, from the jackknife's variance and Student's t."""
    if people < 2 or np.isnan(shifts).any():
        return math.inf
    squares = (shifts - shifts.mean()) ** 2
    # One more pair on which the models differ, so that agreeing on all of a few pairs is no certainty.
    variance = squares.sum() * (1 - 1 / len(shifts)) + 1 / pairs**2
    # A variance that comes from a few of the people is itself uncertain (Satterthwaite's degrees of freedom).
    spread = len(squares) * squares.var()
    freedom = min(people - 1, 2 * squares.sum() ** 2 / spread) if spread else people - 1
    return student_quantile(freedom) * math.sqrt(variance)
