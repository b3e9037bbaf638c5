"""Confidence intervals of error rates that resample people. The pairs of one person are not independent."""

import math
from dataclasses import dataclass

import numpy as np

Z = 1.959964  # 95%

Interval = tuple[float, float]


def student_quantile(freedom: float) -> float:
    """Return what takes the place of `Z` for a variance with so many degrees of freedom.

    It is the series of Abramowitz and Stegun 26.7.5, which is within 1% from two degrees up.
    """
    terms = Z, 2.372272, 2.822499, 2.555850, 1.589534
    return sum(term / freedom**power for power, term in enumerate(terms)) if freedom >= 2 else 12.706


@dataclass(frozen=True)
class Errors:
    """The errors among one kind of pair. An impostor pair counts for both its people."""

    errors_by_person: np.ndarray
    pairs_by_person: np.ndarray
    people_per_pair: int

    @property
    def count(self) -> int:
        return int(self.errors_by_person.sum()) // self.people_per_pair

    @property
    def pairs(self) -> int:
        return int(self.pairs_by_person.sum()) // self.people_per_pair

    @property
    def people(self) -> int:
        return int(np.count_nonzero(self.pairs_by_person))

    @property
    def rate(self) -> float | None:
        return self.count / self.pairs if self.pairs else None

    @property
    def interval(self) -> Interval | None:
        """The 95% confidence interval of the rate.

        It is Wilson's, for as many independent pairs as would have the variance of a jackknife over people.
        """
        if (rate := self.rate) is None:
            return None
        size = self._effective_size(rate)
        centre = rate + Z**2 / (2 * size)
        reach = Z * math.sqrt(rate * (1 - rate) / size + (Z / size / 2) ** 2)
        low, high = ((centre + side * reach) / (1 + Z**2 / size) for side in (-1, 1))
        return (low if rate > 0 else 0.0), (high if rate < 1 else 1.0)

    def _effective_size(self, rate: float) -> float:
        involved = self.pairs_by_person > 0
        pairs_left = self.pairs - self.pairs_by_person[involved]
        if rate in (0, 1) or not pairs_left.all():  # no variance to go by: a trial per person or two people
            return min(self.pairs, max(math.comb(self.people, self.people_per_pair), 1))
        variance = (self.people - 1) * ((self.count - self.errors_by_person[involved]) / pairs_left).var()
        return rate * (1 - rate) / max(float(variance), rate * (1 - rate) / self.pairs)
