"""The training loop: it resumes, steps, logs, validates and saves."""

import logging
from collections.abc import Callable
from contextlib import closing
from typing import Any

from ..runtime.errors import Stopped
from ..runtime.job import Job
from ..runtime.progress import progress as progress_bar
from . import history, run_folder
from .checkpoint import Progress, Saved
from .health import Health
from .metrics import Metrics
from .pace import Pace
from .settings import RunConfig
from .task import Task
from .trainer import Step, Trainer, micro_batch

log = logging.getLogger(__name__)

Begin = Callable[[], Saved | None]


def train(task: Task, config: RunConfig, job: Job, begin: Begin = lambda: None) -> Progress:
    """Train to the end, from the newest checkpoint in `config.out` if there is one.

    If there is none, all ranks call `begin`, which may set the task's weights or give a state to go on from.
    The caller holds `run_folder.claim`. When `job.should_stop`, all ranks save and raise `Stopped`.
    """
    trainer = _resume_or_start(task, config, job, begin)
    progress = trainer.progress
    if progress.step < trainer.total_steps:
        _take_steps(trainer)
    else:
        log.info("%s has finished its %d steps already.", config.out, progress.step)
        progress.val = trainer.validate()  # the validation sets may have changed since
    if progress.broken or progress.skipped:
        log.warning(
            "Replaced %d broken samples and skipped %d steps in all.", progress.broken, progress.skipped
        )
    return progress


def _resume_or_start(task: Task, config: RunConfig, job: Job, begin: Begin) -> Trainer:
    resumed, damaged = history.newest_sound(config.out, task.state().rows, job)
    if resumed:
        run_folder.check_resumable(config, task.fingerprint, task.samples_per_epoch, resumed.manifest)
        log.info("Resuming from step %d.", resumed.manifest.progress.step)
    else:
        job.on_main(lambda: run_folder.check_no_results(config.out))
    config = config.settled(resumed.manifest.config if resumed else None)
    task.adopt(config)
    trainer = Trainer(task, config, job, resumed or begin())

    def prepare_folder() -> None:
        history.set_aside(damaged)
        history.tidy(config.out, config.checkpoint.keep, trainer.progress)
        run_folder.prepare(config, goes_on=trainer.progress.step < trainer.total_steps)

    job.on_main(prepare_folder)
    return trainer


def _take_steps(trainer: Trainer) -> None:
    task, config, job = trainer.task, trainer.config, trainer.job
    progress, total = trainer.progress, trainer.total_steps
    health = Health(config.out, task.max_broken, config.train.max_skipped, job)
    pace = Pace(config.train.batch, config.IF_DATA_IS_SLOW)
    with (
        closing(Metrics(config.out, progress.step, total, job)) as metrics,
        closing(task.batches(micro_batch(config.train, job.world_size), progress.samples)) as batches,
        progress_bar("Training", total, done=progress.step, show=job.is_main, lines=False) as advance,
    ):
        while progress.step < total:
            with job.pulse.timed():
                step = trainer.step(batches)
            failure = health.count(step, progress)
            pace.add(step)
            advance(1)

            # After a skipped step the weights may have diverged: they must not push out a good checkpoint.
            last = progress.step == total and not failure
            validating = last or (step.applied and progress.step % config.log.validate_every == 0)
            scores = trainer.validate() if validating else {}
            best = validating and progress.record(scores)
            if last or scores or progress.step % config.log.every == 0:
                timings = {**pace.report(), "seconds": trainer.watch.take()}
                metrics.write(progress.step, _line(step, progress, task, scores) | timings)
            due = step.applied and (step.save_due or failure)
            if last or best or due or (step.stop and not failure):
                metrics.flush()
                trainer.save()

            if failure:
                raise failure
            if step.stop and not last:
                raise Stopped(
                    f"Stopped and saved at step {progress.step} of {total}. The same command goes on."
                )


def _line(step: Step, progress: Progress, task: Task, scores: dict[str, float]) -> dict[str, Any]:
    counts = {"samples": progress.samples, "skipped": progress.skipped, "broken": progress.broken}
    line = {**step.measures, "epoch": progress.samples / task.samples_per_epoch, **counts}
    return {**line, "val": scores} if scores else line
