"""The random numbers of one training crop, which are fixed by the run's seed and the crop's position."""

import math
from collections.abc import Iterator

import numpy as np

from ...data.loading.order import uniforms

NUMBERS_PER_CROP = 128


class Rng:
    """Hands out the given numbers in [0, 1) in order, so one extra draw changes all later ones."""

    def __init__(self, numbers: np.ndarray) -> None:
        self._numbers: Iterator[float] = iter(numbers.tolist())

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * next(self._numbers)

    def log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def chance(self, probability: float) -> bool:
        return self.uniform() < probability

    def choice(self, values: np.ndarray) -> int:
        return int(values[int(self.uniform(0, len(values)))])

    def spawn(self, count: int) -> list["Rng"]:
        """Return independent generators, for the price of one draw."""
        seed = int(self.uniform(0, 2**53))
        return [Rng(numbers) for numbers in uniforms(seed, np.arange(count), NUMBERS_PER_CROP).T]

    def array(self, count: int) -> np.ndarray:
        """Return any number of values in [0, 1), for the price of one draw."""
        return uniforms(int(self.uniform(0, 2**53)), np.arange(count), 1)[0]
