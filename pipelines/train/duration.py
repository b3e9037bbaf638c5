"""How long a run's steps, validations and saves take together, from what some of them took."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from .settings import RunConfig, in_steps

FROZEN_WORK = 1 / 3  # a frozen network has no backward pass, which is two thirds of the arithmetic
USUAL_NETWORK_SHARE = 0.8
POSITIONS = 500  # at which the schedule is sampled


def work_at(config: RunConfig, length: int, position: float) -> float:
    """Return the network's arithmetic in a step, as a share of that in an unfrozen step at the full side."""
    coming = config.sides_from(position, length) or [1]
    is_frozen = position < in_steps(config.frozen_span(), length)
    return (coming[0] / coming[-1]) ** 2 * (FROZEN_WORK if is_frozen else 1)


def work_from(config: RunConfig, length: int, start: float) -> dict[float, float]:
    """Return each amount of work that the steps from `start` on have, with its share of those steps."""
    positions = start + (length - start) * (np.arange(POSITIONS) + 0.5) / POSITIONS
    counts = Counter(work_at(config, length, int(position)) for position in positions)
    return {work: count / POSITIONS for work, count in counts.items()}


@dataclass(frozen=True)
class Pace:
    """The seconds that the parts of a run have taken."""

    steps: Mapping[float, float]
    """For a step, by its `work_at`."""
    network_share: float = USUAL_NETWORK_SHARE
    """The part of a step that grows with the work. It is needed while only one amount has been timed."""
    validation: float = 0
    save: float = 0

    def step(self, work: float) -> float:
        """Return the seconds of a step, from the straight line through those that are timed."""
        nearest = min(self.steps, key=lambda timed: abs(timed - work))
        slope = steepest = self.steps[nearest] / nearest
        if len(self.steps) == 1:
            slope *= self.network_share
        else:
            slope = np.clip(np.polyfit(list(self.steps), list(self.steps.values()), 1)[0], 0, steepest)
        return float(self.steps[nearest] + slope * (work - nearest))

    def seconds(self, config: RunConfig, steps: range, work: Mapping[float, float]) -> float:
        """Return the seconds of `steps`, numbered from 0, with the validations and saves that follow them."""

        def times(every: int) -> int:
            return (steps.stop - 1) // every - steps.start // every + 1 if steps else 0

        stepping = len(steps) * sum(share * self.step(amount) for amount, share in work.items())
        by_clock = stepping / 60 / config.checkpoint.minutes if config.checkpoint.minutes else 0
        saves = max(times(config.checkpoint.every), by_clock)
        return stepping + times(config.log.validate_every) * self.validation + saves * self.save


def in_words(seconds: float) -> str:
    """Return a duration such as 40 s, 12 min, 3 h 05 min or 2 d 7 h."""
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 48:
        return f"{hours // 24:,} d {hours % 24} h"
    return (
        f"{hours} h {minutes:02} min" if hours else f"{minutes} min" if seconds >= 100 else f"{seconds:.0f} s"
    )
