"""The axes of a chart: where a value is drawn, and which values get a label."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MOST_TICKS = 6
MARGIN = 0.04  # of the values' range, on either side


@dataclass(frozen=True)
class Axis:
    """Maps the values from `low` to `high` onto the pixels from `start` to `end`."""

    start: int
    end: int
    low: float
    high: float
    logarithmic: bool = False
    """`low` and `high` are then powers of ten."""
    finest: float = 0
    """The least distance between two ticks."""

    @classmethod
    def around(
        cls, pixels: tuple[int, int], values: np.ndarray, log: bool = False, finest: float = 0
    ) -> "Axis":
        """Return an axis that shows all of `values`, with a margin."""
        values = np.log10(values) if log else values
        low, high = float(values.min()), float(values.max())
        if log:  # so that it has a tick
            low = min(low, math.floor(high))
        is_flat = math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-20)
        margin = max(finest, MARGIN * abs(high), 1e-9 if high else 1) if is_flat else MARGIN * (high - low)
        return cls(*pixels, low - margin, high + margin, log, finest)

    def place(self, values: Sequence[float] | np.ndarray) -> list[float]:
        """Return each value's pixel. A value beyond the axis is put at its end."""
        scaled = np.log10(np.maximum(values, 1e-300)) if self.logarithmic else np.asarray(values, float)
        return np.interp(scaled, (self.low, self.high), (self.start, self.end)).round(1).tolist()

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The pixel and the label of a few round values."""
        least = max((self.high - self.low) / MOST_TICKS, self.finest, self.logarithmic)
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
        values = step * np.arange(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        values = 10**values if self.logarithmic else values
        return list(zip(self.place(values), map(_label, values.tolist()), strict=True))


def _label(value: float) -> str:
    for size, prefix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:g}{prefix}"
    return f"{value:g}".replace("e-0", "e-")
