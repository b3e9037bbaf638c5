"""The training loop: it resumes, steps, logs, validates and saves."""

import logging
from contextlib import closing, suppress

from ..checkpoints import history
from ..checkpoints.checkpoint import Progress, Unlogged
from ..runtime.allocation import seconds_in_allocation
from ..runtime.config import dotted
from ..runtime.errors import InputError, Outage, Stopped, SvfaceError
from ..runtime.job import Job
from ..runtime.permissions import Sources
from ..runtime.progress import progress as progress_bar
from . import run_folder
from .events import Callback, Event, Events
from .health import Health
from .metrics import Metrics, finite_or_none
from .parent import parent_digest
from .settings import RunConfig
from .task import Task
from .throughput import Throughput
from .time_left import TimeLeft
from .trackers import require_trackers, tracking
from .trainer import Step, Trainer

log = logging.getLogger(__name__)


def train(
    task: Task, config: RunConfig, job: Job, callback: Callback | None = None, sources: Sources = ()
) -> Progress:
    """Train to the end, from the newest checkpoint in `config.out` if there is one.

    The caller holds `run_folder.claim`. When `job.should_stop`, all ranks save and raise `Stopped`.
    They save before any other error too, where they all raise it and the weights are healthy.
    The run is kept as private as `sources`, a sample of the data's files.
    """
    job.on_main(lambda: require_trackers(config))
    trainer = _resume_or_start(task, config, job, sources)
    progress = trainer.progress
    with closing(trainer):
        if trains := _has_work_left(trainer):
            with tracking(trainer.config, job, resuming=progress.step > 0) as trackers:
                _Loop(trainer, Events([*trackers, callback] if callback else trackers, job)).run()
        else:
            log.info("%s has finished its %d steps already.", config.out, progress.step)
        if progress.ended_early:
            log.info(
                "Ended early at step %d, after %d validations without a new best. "
                "To train on, raise train.patience.",
                progress.step, progress.stale,
            )  # fmt: skip
        if progress.ended_early or not trains:  # in float32, and on the sets of today
            progress.val = trainer.validate()
    if progress.broken or progress.skipped:
        log.warning(
            "Replaced %d corrupt samples and skipped %d steps in all.", progress.broken, progress.skipped
        )
    return progress


def _resume_or_start(task: Task, config: RunConfig, job: Job, sources: Sources) -> Trainer:
    """Build the trainer from the newest valid checkpoint or from the start, and prepare the run folder."""
    try:
        resumed, damaged = history.newest_valid(config.out, task.state().rows, job)
    except InputError:  # another experiment's checkpoints may lack this one's rows, and are not damaged
        job.on_main(lambda: run_folder.check_usable(config, task.fingerprint, task.samples_per_epoch))
        raise
    if resumed:
        saved = resumed.manifest
        extension = run_folder.check_resumable(config, task.fingerprint, task.samples_per_epoch, saved)
        has_same_paths = config.flat().get("data.val") == dotted(saved.config).get("data.val")
        if (best := saved.progress.best) and best.inputs is None:  # then only the paths can tell
            best.inputs = task.validation_inputs if has_same_paths else "other sets"
        log.info("Resuming from step %d.", saved.progress.step)
        if extension:
            log.info("%s", extension)
    else:
        job.on_main(lambda: run_folder.check_no_results(config.out))
    config = config.settled(resumed.manifest.config if resumed else None)
    task.adopt(config)
    trainer = Trainer(task, config, job, resumed or task.begin())
    if not resumed:
        trainer.progress.parent = job.on_main(lambda: parent_digest(config))
        _warn_of_idle_patience(config, trainer.total_steps)
    if trainer.schedule.batch != config.train.batch:
        log.warning(
            "The schedule follows the samples: its keys count steps of %d, as before train.batch changed. "
            "With %d, the run ends at step %d.",
            trainer.schedule.batch, config.train.batch, trainer.total_steps,
        )  # fmt: skip

    def prepare_folder() -> None:
        history.set_aside(damaged)
        history.prune_checkpoints(config.out, config.checkpoint.keep, trainer.progress)
        run_folder.prepare(config, _has_work_left(trainer), sources)

    job.on_main(prepare_folder)
    task.record_origin(trainer.progress)
    return trainer


def _warn_of_idle_patience(config: RunConfig, steps: int) -> None:
    validations = (steps - 1) // config.log.validate_every
    if config.train.patience and validations <= config.train.patience:  # the first is always a best
        log.warning(
            "train.patience=%d cannot end this run, which validates %d times before the last of its %d "
            "steps. Lower log.validate_every from %d.",
            config.train.patience, validations, steps, config.log.validate_every,
        )  # fmt: skip


def _has_work_left(trainer: Trainer) -> bool:
    return trainer.progress.step < trainer.total_steps or trainer.progress.unlogged is not None


class _Loop:
    """Takes the steps, and decides after each whether to log, validate, save or stop."""

    def __init__(self, trainer: Trainer, events: Events) -> None:
        config, job, progress = trainer.config, trainer.job, trainer.progress
        self._trainer, self._config, self._job, self._progress = trainer, config, job, progress
        self._health = Health(config, trainer.schedule, job, progress)
        self._throughput = Throughput(config.train.batch, config.IF_DATA_IS_SLOW)
        allocation = seconds_in_allocation() if job.is_main else None
        self._left = TimeLeft(config, trainer.schedule, progress, allocation)
        logged = progress.step - (progress.unlogged is not None)
        self._metrics = Metrics(config, logged, trainer.total_steps, job)
        self._events = events
        # What earlier steps have asked for, while the weights were already a step further.
        self._failure: SvfaceError | None = None
        self._stop = self._must_catch_up = False
        trainer.saver.on_saved = lambda step, folder: events.add(Event("save", step, checkpoint=folder))

    def run(self) -> None:
        trainer, job, progress, total = self._trainer, self._job, self._progress, self._trainer.total_steps
        size = self._config.train.micro_batch(job.world_size)
        with (
            closing(trainer.task.batches(size, progress.samples)) as batches,
            progress_bar(
                "Training", total, done=progress.step, show=job.is_main, time_left=lambda: self._left.text
            ) as advance,
        ):
            try:
                self._validate_and_log()
                while progress.step < trainer.total_steps:
                    with job.pulse.timed():
                        step = trainer.step(batches, self._may_look_ahead())
                    self._left.step()
                    advance(1)
                    self._after(step)
                self._finish_save()
            except Stopped as stop:
                if not job.is_shared(stop):
                    raise
                try:
                    self._save_before_ending()
                except Outage as outage:
                    told = f"Step {progress.step} is not saved. The run will resume from its last checkpoint."
                    raise job.shared(Outage(f"{outage}\n{told}")) from None
                told = f"Stopped and saved at step {progress.step} of {total}. The same command resumes."
                kind = Outage if isinstance(stop, Outage) else Stopped
                raise job.shared(kind(f"{stop}\n{told}".strip())) from None
            except Exception as error:
                if job.is_shared(error) and trainer.intact and not self._health.may_have_diverged:
                    with suppress(Exception):  # the first error says more
                        self._save_before_ending()
                raise

    def _may_look_ahead(self) -> bool:
        """Return whether the coming step needs no logging, validating, saving or stopping after it."""
        config, step = self._config, self._progress.step + 1
        is_regular = step % config.log.every == 0 or step % config.log.validate_every == 0
        may_end_a_streak = self._health.may_have_diverged or config.train.max_skipped == 1
        return not (is_regular or self._trainer.saver.is_due(step) or may_end_a_streak or self._must_catch_up)

    def _after(self, step: Step) -> None:
        """Count a step, and then log, validate, save or raise as it asks, unless the weights are ahead."""
        trainer, progress, every = self._trainer, self._progress, self._config.log
        latest = self._health.count(step, progress)
        failure = self._failure = self._failure or latest
        self._throughput.add(step)
        self._stop |= step.stop
        self._must_catch_up = trainer.is_ahead and bool(
            failure or step.stop or step.save_due or step.io_failed
        )
        if trainer.is_ahead:
            return
        last = progress.step == trainer.total_steps and not (failure and self._health.may_have_diverged)
        healthy = step.applied or step.overflowed
        validating = last or (healthy and progress.step % every.validate_every == 0)
        if validating or progress.step % every.every == 0:
            counts = {"samples": progress.samples, "skipped": progress.skipped, "broken": progress.broken}
            epoch = progress.samples / trainer.task.samples_per_epoch
            line = {**step.measures, "epoch": epoch, **counts, **self._throughput.report()}
            progress.unlogged = Unlogged(line=line, validating=validating)
        if not validating:
            self._validate_and_log()

        if failure:
            raise self._job.shared(failure)
        if step.io_failed:
            trainer.raise_data_error()
            trainer.saver.wait()
        if self._stop and not last:
            raise self._job.shared(Stopped())
        if last or (healthy and step.save_due):  # first, since validating may take long, or fail
            self._save(background=not last)
        self._validate_and_log()

    def _validate_and_log(self) -> None:
        trainer, progress = self._trainer, self._progress
        if not (unlogged := progress.unlogged):
            return
        scores = {}
        if unlogged.validating:
            with self._left.pause("validation"):
                scores = trainer.validate()
        must_save = unlogged.validating and trainer.record(scores)
        if scores or progress.step == trainer.total_steps or progress.step % self._config.log.every == 0:
            seconds = {"seconds": trainer.watch.take()}
            self._left.note_parts(seconds["seconds"])
            line = unlogged.line | ({"val": scores} if scores else {}) | seconds
            left = self._left.describe() if progress.step < trainer.total_steps else ""
            self._metrics.write(progress.step, line, left)
            self._events.add(Event("step", progress.step, finite_or_none(unlogged.line | seconds)))
        if scores:
            self._events.add(Event("validation", progress.step, dict(scores)))
        progress.unlogged = None
        if trainer.saver.is_current:
            self._metrics.flush()
            trainer.saver.amend()
        elif must_save:
            self._save(background=True)
        self._events.deliver()

    def _save(self, background: bool) -> None:
        with self._left.pause("save"):
            self._finish_save()
            self._metrics.flush()
            self._trainer.save(background)

    def _finish_save(self) -> None:
        """Wait for the save under way, and tell the callbacks of it before a newer one can remove it."""
        self._trainer.watch.switch("saving")
        self._trainer.saver.wait()
        self._events.deliver()

    def _save_before_ending(self) -> None:
        saver = self._trainer.saver
        try:
            saver.wait()
        except SvfaceError as error:  # its cause may have passed
            log.warning("%s", error)
        if not saver.is_current:
            with suppress(SvfaceError):  # the weights matter more than the lines
                self._metrics.flush()
            self._trainer.save()
        with suppress(Stopped):  # it is stopping already
            self._events.deliver()
