"""Counts what goes wrong in a run, and stops it when that is too much. All ranks decide alike."""

import logging
from pathlib import Path

from ..runtime.errors import InputError, SvfaceError
from ..runtime.files import writing
from ..runtime.job import Job
from .checkpoint import Progress

log = logging.getLogger(__name__)

# Fewer samples say little about a share.
LEAST_SAMPLES = 1000
NAMED_IN_THE_LOG = 20


class Health:
    def __init__(self, run: Path, max_broken: float, max_skipped: int, job: Job) -> None:
        self._max_broken, self._max_skipped, self._job = max_broken, max_skipped, job
        self._list = run / "broken.txt"
        self._streak = 0
        self._named: set[str] = set()
        if job.is_main and self._list.exists():
            self._named.update(self._list.read_text("utf-8", "replace").splitlines())

    def count_broken(self, progress: Progress, own: list[str]) -> None:
        """Call on all ranks, after a step in which any of them replaced a sample."""
        messages = [message for each in self._job.gather(own) for message in each]
        progress.broken += len(messages)
        for message in messages:
            if self._job.is_main and message not in self._named:
                self._named.add(message)
                with writing(self._list), self._list.open("a", encoding="utf-8", errors="replace") as file:
                    print(message, file=file)
                if len(self._named) <= NAMED_IN_THE_LOG:
                    log.warning("Replaced a broken sample: %s", message)
        if progress.samples >= LEAST_SAMPLES and progress.broken > self._max_broken * progress.samples:
            raise InputError(
                f"data.train: {progress.broken:,} of the first {progress.samples:,} samples were broken "
                f"({progress.broken / progress.samples:.1%}), and data.max_broken is {self._max_broken:g}. "
                f"{self._list} names them. Repair the data, or raise data.max_broken."
            )

    def count_step(self, progress: Progress, applied: bool) -> None:
        self._streak = 0 if applied else self._streak + 1
        if applied:
            return
        progress.skipped += 1
        log.warning("Skipped step %d: its loss or gradient is not finite.", progress.step)
        if self._streak >= self._max_skipped:
            raise SvfaceError(
                f"The loss or its gradient was not finite in {self._streak} steps in a row, up to step "
                f"{progress.step}. Those steps changed nothing, and the checkpoints are as they were. "
                "Lower train.lr, lengthen train.warmup, or set train.precision=float32."
            )
