"""Samples per second, and a warning when the loader is the bottleneck. Validating and saving do not count."""

import logging
from dataclasses import dataclass

from .trainer import Step

log = logging.getLogger(__name__)

MAX_WAIT_SHARE = 0.1
# The share is judged over windows of at least this length, so that one slow read raises no alarm.
JUDGED_STEPS, JUDGED_SECONDS = 20, 5.0


@dataclass
class _Window:
    steps: int = 0
    seconds: float = 0.0
    waiting: float = 0.0

    def add(self, step: Step) -> None:
        self.steps += 1
        self.seconds += step.seconds
        self.waiting += min(step.seconds_waiting, step.seconds)


class Throughput:
    """Adds up the steps' times, and warns once if too much of them is spent waiting for data."""

    def __init__(self, batch: int, remedy: str) -> None:
        self._batch, self._remedy, self._warned = batch, remedy, False
        self._reported = _Window()
        self._judged: _Window | None = None

    def add(self, step: Step) -> None:
        self._reported.add(step)
        if self._judged is None:  # the first step also waits for the loader to start
            self._judged = _Window()
            return
        self._judged.add(step)
        if self._judged.steps >= JUDGED_STEPS and self._judged.seconds >= JUDGED_SECONDS:
            self._judge(self._judged.waiting / self._judged.seconds)
            self._judged = _Window()

    def report(self) -> dict[str, float]:
        """Return the speed and the share of waiting since the last report."""
        window, self._reported = self._reported, _Window()
        return {
            "samples_per_second": window.steps * self._batch / window.seconds,
            "data_wait": window.waiting / window.seconds,
        }

    def _judge(self, share: float) -> None:
        if share > MAX_WAIT_SHARE and not self._warned:
            self._warned = True
            log.warning("The run waits for data %.0f%% of the time. %s", 100 * share, self._remedy)
