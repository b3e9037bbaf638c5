"""Stops a run with too many corrupt samples, or non-finite or collapsed steps. All ranks decide alike."""

import logging

from ..checkpoints.checkpoint import Progress
from ..runtime.errors import InputError, SvfaceError
from ..runtime.files import writing
from ..runtime.job import Job
from ..runtime.permissions import inherit_privacy
from ..runtime.run_files import CONFIG, CORRUPT_LIST
from .schedule import Schedule
from .settings import RunConfig
from .task import STRANGER_COSINE
from .trainer import Step

log = logging.getLogger(__name__)

# The corrupt share is taken of at least this many samples, or bad luck in the first steps would stop a run.
MIN_SAMPLES = 10_000
NAMED_IN_THE_LOG = 20
COLLAPSED_COSINE = 0.95  # between strangers, for whom a network that learns gives about 0


class Health:
    """Counts a run's corrupt samples and bad steps against the config's limits."""

    def __init__(self, config: RunConfig, schedule: Schedule, job: Job, start: Progress) -> None:
        self._max_broken, self._settings, self._job = config.data.max_broken, config.train, job
        self._list_file, self._schedule = config.out / CORRUPT_LIST, schedule
        self._skipped_in_a_row, self._has_collapsed, self._start = 0, False, start.model_copy()
        self._listed: set[str] = set()
        if job.is_main and self._list_file.exists():
            self._listed.update(self._list_file.read_text("utf-8", "surrogateescape").splitlines())

    @property
    def may_have_diverged(self) -> bool:
        """Whether the last step was non-finite or ended a collapse, so these weights must not be saved."""
        return self._skipped_in_a_row > 0 or self._has_collapsed

    def count(self, step: Step, progress: Progress) -> SvfaceError | None:
        """Count a step, and return the reason to stop if there is one. All ranks call it."""
        too_many_skipped = self._count_skipped(step, progress)
        collapse = self._count_collapsed(step, progress)
        return self._count_corrupt(step, progress) or too_many_skipped or collapse

    def _count_corrupt(self, step: Step, progress: Progress) -> SvfaceError | None:
        if not step.any_corrupt:
            return None
        messages = [message for each in self._job.gather(step.own_corrupt) for message in each]
        progress.broken += len(messages)
        try:
            self._job.on_main(lambda: self._list_corrupt(messages))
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
            f"{self._list_file} names them. Repair the data and set another out, or raise data.max_broken."
        )

    def _list_corrupt(self, messages: list[str]) -> None:
        for message in messages:
            if message not in self._listed:
                self._listed.add(message)
                with writing(self._list_file), self._list_file.open("ab") as file:
                    if not file.tell():  # the config is as private as the data
                        inherit_privacy(self._list_file.with_name(CONFIG), self._list_file)
                    file.write(f"{message}\n".encode(errors="surrogateescape"))
                if len(self._listed) <= NAMED_IN_THE_LOG:
                    log.warning("Replaced a corrupt sample: %s", message)

    def _count_skipped(self, step: Step, progress: Progress) -> SvfaceError | None:
        if step.overflowed:
            return None
        self._skipped_in_a_row = 0 if step.applied else self._skipped_in_a_row + 1
        if self._skipped_in_a_row:
            log.warning("Skipped step %d: its loss or gradient is not finite.", progress.step)
        if self._skipped_in_a_row < self._settings.max_skipped:
            return None
        return SvfaceError(
            f"The loss or its gradient was not finite in {self._skipped_in_a_row} steps in a row, up to step "
            f"{progress.step}. Those steps changed nothing, and the checkpoints are as they were. "
            "Lower train.lr, lengthen train.warmup, or set train.precision=float32."
        )

    def _count_collapsed(self, step: Step, progress: Progress) -> SvfaceError | None:
        """Count a step with collapsed embeddings, but not in the warm-up: a new network may start so."""
        settings, schedule, cosine = self._settings, self._schedule, step.measures.get(STRANGER_COSINE, 0)
        if not step.applied or schedule.position(progress) <= settings.warmup_steps(schedule.length):
            return None
        progress.collapsed = progress.collapsed + 1 if cosine > COLLAPSED_COSINE else 0
        is_last = schedule.steps_left(progress, settings.batch) <= 0  # no time is left to recover
        if progress.collapsed < settings.max_collapsed / (4 if is_last else 1):
            return None
        self._has_collapsed = True
        return SvfaceError(
            f"The embeddings have collapsed: for {progress.collapsed} steps, up to step {progress.step}, all "
            f"faces got nearly the same one (strangers have a mean cosine of {cosine:.3f}, and about 0 is "
            "usual). No model was exported. The usual causes are large first steps, and a boost on support "
            "vectors that is not fixed. Start again in another out, with train.warmup=0.1 loss.fixed=true or "
            "a lower train.lr."
        )
