"""Counts corrupt samples and non-finite steps, and stops a run that has too many. All ranks decide alike."""

import logging
from pathlib import Path

from ..checkpoints.checkpoint import Progress
from ..runtime.errors import InputError, SvfaceError
from ..runtime.files import writing
from ..runtime.job import Job
from ..runtime.run_files import CORRUPT_LIST
from .trainer import Step

log = logging.getLogger(__name__)

# The corrupt share is taken of at least this many samples, or bad luck in the first steps would stop a run.
MIN_SAMPLES = 10_000
NAMED_IN_THE_LOG = 20


class Health:
    def __init__(self, run: Path, max_broken: float, max_skipped: int, job: Job, start: Progress) -> None:
        self._max_broken, self._max_skipped, self._job = max_broken, max_skipped, job
        self._list = run / CORRUPT_LIST
        self._streak, self._start = 0, start.model_copy()
        self._named: set[str] = set()
        if job.is_main and self._list.exists():
            self._named.update(self._list.read_text("utf-8", "surrogateescape").splitlines())

    @property
    def may_have_diverged(self) -> bool:
        """The last step was non-finite, so these weights must not replace a good checkpoint."""
        return self._streak > 0

    def count(self, step: Step, progress: Progress) -> SvfaceError | None:
        """Call on all ranks after every step. It returns the reason to stop, if there is one."""
        too_many_skipped = self._count_skipped(step, progress)
        return self._count_corrupt(step, progress) or too_many_skipped

    def _count_corrupt(self, step: Step, progress: Progress) -> SvfaceError | None:
        if not step.any_corrupt:
            return None
        messages = [message for each in self._job.gather(step.own_corrupt) for message in each]
        progress.broken += len(messages)
        try:
            self._job.on_main(lambda: self._name(messages))
        except SvfaceError as error:
            return error
        # A stored count alone stops nothing: its cause may be gone, as when it was an outage.
        for since in Progress(), self._start:
            samples = max(progress.samples - since.samples, MIN_SAMPLES)
            if progress.broken - since.broken <= self._max_broken * samples:
                return None
        return InputError(
            f"data.train: {progress.broken:,} of the first {progress.samples:,} samples were corrupt "
            f"({progress.broken / progress.samples:.1%}), and data.max_broken is {self._max_broken:g}. "
            f"{self._list} names them. Repair the data and set another out, or raise data.max_broken."
        )

    def _name(self, messages: list[str]) -> None:
        for message in messages:
            if message not in self._named:
                self._named.add(message)
                with writing(self._list), self._list.open("ab") as file:
                    file.write(f"{message}\n".encode(errors="surrogateescape"))
                if len(self._named) <= NAMED_IN_THE_LOG:
                    log.warning("Replaced a corrupt sample: %s", message)

    def _count_skipped(self, step: Step, progress: Progress) -> SvfaceError | None:
        if step.overflowed:
            return None
        self._streak = 0 if step.applied else self._streak + 1
        if self._streak:
            log.warning("Skipped step %d: its loss or gradient is not finite.", progress.step)
        if self._streak < self._max_skipped:
            return None
        return SvfaceError(
            f"The loss or its gradient was not finite in {self._streak} steps in a row, up to step "
            f"{progress.step}. Those steps changed nothing, and the checkpoints are as they were. "
            "Lower train.lr, lengthen train.warmup, or set train.precision=float32."
        )
