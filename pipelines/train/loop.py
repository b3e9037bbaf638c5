"""The training loop: it resumes, steps, logs, validates and saves."""

import logging
import math
import time
from contextlib import ExitStack, closing
from typing import Any

from ..runtime.errors import Stopped
from ..runtime.job import Job
from ..runtime.progress import progress as progress_bar
from . import checkpoint, run_folder
from .checkpoint import Progress
from .health import Health
from .metrics import Metrics
from .settings import RunConfig
from .task import Task
from .trainer import Step, Trainer, micro_batch

log = logging.getLogger(__name__)


def train(task: Task, config: RunConfig, job: Job) -> Progress:
    """Train to the end, from the newest checkpoint in `config.out` if there is one.

    The caller holds `run_folder.claim`. When `job.should_stop`, all ranks save and raise `Stopped`.
    """
    trainer = _resume_or_start(task, config, job)
    progress, total = trainer.progress, trainer.total_steps
    if progress.step == total:
        log.info("%s has finished its %d steps already.", config.out, total)
        return progress

    health = Health(config.out, task.max_broken, config.train.max_skipped, job)
    with ExitStack() as stack:
        metrics = (
            stack.enter_context(closing(Metrics(config.out, progress.step, total))) if job.is_main else None
        )
        size = micro_batch(config.train, job.world_size)
        batches = stack.enter_context(closing(task.batches(size, progress.samples)))
        advance = stack.enter_context(
            progress_bar("Training", total, done=progress.step, show=job.is_main, lines=False)
        )
        pace = _Pace(config.train.batch)
        while progress.step < total:
            step = pace.time(trainer, batches)
            health.count_step(progress, step.applied)
            if step.any_broken:
                health.count_broken(progress, step.own_broken)
            if math.isfinite(step.measures["loss"]):
                progress.loss = step.measures["loss"]
            advance(1)

            last = progress.step == total
            scores = trainer.validate() if last or progress.step % config.log.validate_every == 0 else {}
            progress.val = scores or progress.val
            if metrics and (last or scores or progress.step % config.log.every == 0):
                metrics.write(
                    progress.step,
                    _line(step, progress, task) | pace.report() | ({"val": scores} if scores else {}),
                )
            if last or step.stop or progress.step % config.checkpoint.every == 0:
                if metrics:
                    metrics.flush()
                trainer.save()
            if step.stop and not last:
                raise Stopped(
                    f"Stopped and saved at step {progress.step} of {total}. The same command goes on."
                )
    if progress.broken or progress.skipped:
        log.warning(
            "Replaced %d broken samples and skipped %d steps in all.", progress.broken, progress.skipped
        )
    return progress


def _resume_or_start(task: Task, config: RunConfig, job: Job) -> Trainer:
    total = config.train.total_steps(task.samples_per_epoch)
    resumed, damaged = checkpoint.newest_sound(config.out, task.state().rows, job)
    if resumed:
        run_folder.check_resumable(config, task.fingerprint, total, resumed.manifest)
        log.info("Resuming from step %d.", resumed.manifest.progress.step)
    trainer = Trainer(task, config, job, resumed)

    def prepare_folder() -> None:
        run_folder.write_config(config)
        checkpoint.set_aside(damaged)
        checkpoint.tidy(config.out, config.checkpoint.keep)
        if trainer.progress.step < total:
            run_folder.remove_results(config.out)

    job.on_main(prepare_folder)
    return trainer


def _line(step: Step, progress: Progress, task: Task) -> dict[str, Any]:
    counts = {"samples": progress.samples, "skipped": progress.skipped, "broken": progress.broken}
    return {**step.measures, "epoch": progress.samples / task.samples_per_epoch, **counts}


class _Pace:
    """Throughput since the last report, without the time spent validating and saving."""

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._steps, self._seconds, self._waiting = 0, 0.0, 0.0

    def time(self, trainer: Trainer, batches: Any) -> Step:
        started = time.perf_counter()
        step = trainer.step(batches)
        self._steps += 1
        self._seconds += time.perf_counter() - started
        self._waiting += step.seconds_waiting
        return step

    def report(self) -> dict[str, float]:
        steps, seconds, waiting = self._steps, self._seconds, self._waiting
        self._steps, self._seconds, self._waiting = 0, 0.0, 0.0
        return {"samples_per_second": steps * self._batch / seconds, "data_wait": waiting / seconds}
