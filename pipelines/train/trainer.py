"""One optimiser step of a Task, and everything that a step depends on, to save and to restore."""

import hashlib
import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..checkpoints.checkpoint import NETWORK, OPTIMIZER, SHARED, Checkpoint, Progress, own_files
from ..runtime.hardware.transfer import download, upload
from ..runtime.job import Job
from ..runtime.signals import children_shielded
from .engine.deepspeed_engine import Engine
from .saver import Saver
from .schedule import Schedule
from .settings import RunConfig, TrainSettings, in_steps
from .stopwatch import Stopwatch
from .task import Task

log = logging.getLogger(__name__)


class Step(NamedTuple):
    """What a step did. All but `own_corrupt` and `seconds` is the same on every rank."""

    measures: dict[str, float]
    applied: bool
    stop: bool
    save_due: bool
    any_corrupt: bool
    own_corrupt: list[str]
    seconds: float
    seconds_waiting: float  # for data, on the rank that waited longest, which holds up the others
    overflowed: bool = False
    """It was not applied only because the loss scale was too high, which is no divergence."""
    io_failed: bool = False
    """A rank has no next batch, or has failed to write a checkpoint."""


class _Launched(NamedTuple):
    """A step that is queued on the device, and whose outcome the host has not read."""

    numbers: Callable[[], np.ndarray]
    measures: list[str]
    lr: float
    corrupt: list[str]


def reads_late(settings: TrainSettings, job: Job) -> bool:
    """Return whether a step's flags may be read once the next step is launched.

    A CPU has no queue to keep full. ZeRO 1 and 2 read the gradients' norm on the host in DeepSpeed's step.
    """
    return job.device.type == "cuda" and not settings.zero


class Trainer:
    """Holds a task with its engine, schedule and progress, and takes, validates and saves its steps."""

    def __init__(self, task: Task, config: RunConfig, job: Job, resumed: Checkpoint | None = None) -> None:
        self.task, self.config, self.job = task, config, job
        self.progress = resumed.manifest.progress.model_copy() if resumed else Progress()
        self.schedule = Schedule.of(config.train, task.samples_per_epoch, self.progress)
        self.progress.schedule_batch = self.schedule.batch
        steps_left = self.schedule.steps_left(self.progress, config.train.batch)
        self.total_steps = self.progress.step + max(0, steps_left)
        self.progress.ended_early &= steps_left <= 0  # or else it has been given more patience
        self._frozen_until = in_steps(config.frozen_span(), self.schedule.length)
        if self._frozen_until >= self.schedule.length:
            log.warning("The network is frozen for all %d steps, so it will not change.", self.total_steps)
        if resumed:  # before the engine, which under ZeRO takes its own copy of the weights
            task.network.load_state_dict(resumed.read(NETWORK))
            resumed.fill(task.state())
            task.restore(resumed.read(SHARED), resumed.manifest.world_size != job.world_size)
        sides = config.sides_from(self.schedule.position(self.progress), self.schedule.length)
        self.engine = Engine(task.network.train(), config.train, job, sides)
        if resumed:
            self.engine.load_optimizer_state(resumed.read(OPTIMIZER))
        self.saver = Saver(config, self.progress, job)
        self.watch = Stopwatch(job.device)
        self._reads_late = reads_late(config.train, job)
        self.steps_fetched_ahead = 2 if self._reads_late else 1
        """Far enough that all ranks have read of a missing batch before any launches its step."""
        self._fetched: deque[list[Any]] = deque()
        self._unread: deque[_Launched] = deque()
        self._data_error: Exception | None = None
        self._late_error: Exception | None = None
        self._intact = True  # False after a failure in the midst of an update

    @property
    def is_ahead(self) -> bool:
        """Whether the weights are a step further than `progress`."""
        return bool(self._unread)

    @property
    def intact(self) -> bool:
        """Whether the weights and optimisers are exactly those of `progress`, so they may be saved."""
        return self._intact and not self.is_ahead

    def close(self) -> None:
        self.saver.close()
        self.engine.close()

    def step(self, batches: Iterator[Any], look_ahead: bool = False) -> Step:
        """Take the next step, and count it in `progress`.

        With `look_ahead`, where `reads_late`, the step after it is launched before the host waits for this
        one, so the device never runs dry. Until a call without it, nothing may be saved or validated.
        """
        started = perf_counter()
        if self._late_error:
            raise self._late_error
        if not self._unread:
            self._launch(batches)
        if look_ahead and self._reads_late and self.progress.step + 1 < self.total_steps:
            try:
                self._launch(batches)
            except Exception as error:
                if not (self._intact and self.job.is_shared(error)):
                    raise
                self._late_error = error  # the step before it is sound, and must be counted to be saved
        self.watch.switch("waiting")
        return self._read(self._unread.popleft(), started)

    @children_shielded()  # any step may compile: the first, and one with a new shape
    def _launch(self, batches: Iterator[Any]) -> None:
        """Queue a whole step on the device, which decides by itself whether to skip the update."""
        start, ahead = self.progress, len(self._unread)
        counts = {"step": start.step + ahead, "samples": start.samples + ahead * self.config.train.batch}
        step, position = counts["step"], self.schedule.position(start.model_copy(update=counts))
        self.engine.freeze(position < self._frozen_until)
        self.task.follow_schedule(self.schedule.length, position, step)
        waited = 0.0
        if not self._fetched:
            waited += self._fetch(batches, max(1, self.total_steps - step))
            self.raise_data_error()
        try:
            measures, corrupt = self._accumulate(step)
        except Exception:
            self._abandon()
            raise
        self._intact = False
        waited += self._fetch(batches, self.total_steps - step - 1)

        # One exchange tells every rank what the others know.
        waits = [waited * (rank == self.job.rank) for rank in range(self.job.world_size)]
        io_failed = self._data_error is not None or self.saver.failed
        flags = torch.tensor([self.job.should_stop(), io_failed, self.saver.is_overdue, len(corrupt), *waits])
        self.watch.switch("backbone")
        on_device = torch.stack([self.engine.clip(), self.engine.diverged(), *measures.values()])
        self.watch.switch("waiting")
        summed = self.job.sum(torch.cat([on_device, upload(flags, self.job.device)]))

        lr = self.config.train.learning_rate(position, self.schedule.length)
        applied = self._apply(lr, *(summed[:2] > 0))
        scale = self.engine.loss_scale
        verdict = torch.stack(
            [applied, self.engine.overflowed, summed.new_zeros(()) if scale is None else scale]
        )
        self._unread.append(
            _Launched(download(torch.cat([verdict, summed[2:]])), list(measures), lr, corrupt)
        )
        self._intact = True

    def _read(self, launched: _Launched, started: float) -> Step:
        """Wait for a step's flags and measures. It is the host's one wait for the device in a step."""
        progress, count = self.progress, len(launched.measures)
        applied, overflowed, scale, *sums = launched.numbers().tolist()
        means = {
            name: x / self.job.world_size for name, x in zip(launched.measures, sums[:count], strict=True)
        }
        stops, io_failures, overdue, any_corrupt, *waits = sums[count:]
        progress.step += 1
        progress.samples += self.config.train.batch
        progress.skipped += not (applied or overflowed)
        if math.isfinite(means["loss"]):
            progress.loss = means["loss"]
        return Step(
            measures={**means, "lr": launched.lr} | ({"loss_scale": scale} if scale else {}),
            applied=applied > 0,
            stop=stops > 0,
            save_due=overdue > 0 or self.saver.is_due(progress.step),
            any_corrupt=any_corrupt > 0,
            own_corrupt=launched.corrupt,
            seconds=perf_counter() - started,
            seconds_waiting=max(waits),
            overflowed=overflowed > 0,
            io_failed=io_failures > 0,
        )

    def raise_data_error(self) -> None:
        """Raise on all ranks if any could not fetch its next batches."""
        with self.job.failing_together():
            if self._data_error:
                raise self._data_error

    def validate(self) -> dict[str, float]:
        self.watch.switch("validation")
        with self.engine.main_statistics(), self.job.failing_together():
            return self.task.validate(self.progress.step >= self.total_steps)

    def record(self, scores: dict[str, float]) -> bool:
        """Note a validation, end the run if it is out of patience, and return whether to save this step.

        The weights are never ahead of a validated step, so the run can end right here.
        """
        progress, schedule = self.progress, self.schedule
        lags = schedule.position(progress) <= self.config.lagging_steps(schedule.length)
        is_best = progress.record(scores, lags, self.task.validation_inputs)
        # A collapse must end in its own error, which exports nothing.
        may_end = progress.step < self.total_steps and not progress.collapsed
        if may_end and self.config.train.is_out_of_patience(progress.stale):
            progress.ended_early, self.total_steps = True, progress.step
        return is_best or progress.ended_early

    def save(self, background: bool = False) -> None:
        self.watch.switch("saving")
        state = self.task.state()
        whole = {
            NETWORK: self.task.network.state_dict(),
            OPTIMIZER: self.engine.optimizer_state(),
            SHARED: state.shared,
        }
        self.saver.save(own_files(whole, state, self.job), self.task.fingerprint, background)

    def _fetch(self, batches: Iterator[Any], steps_left: int) -> float:
        """Get the micro-batches of the coming steps, and return the seconds that this took."""
        self.watch.switch("data")
        asked = perf_counter()
        try:
            while len(self._fetched) < min(self.steps_fetched_ahead, steps_left) and not self._data_error:
                self._fetched.append([next(batches) for _ in range(self.config.train.accumulate)])
        except Exception as error:
            self._data_error = error
        return perf_counter() - asked

    def _accumulate(self, step: int) -> tuple[dict[str, Tensor], list[str]]:
        """Run a step's forward and backward passes. Return its mean measures and its corrupt samples."""
        self._seed_dropout(step)
        micro_batches = self._fetched.popleft()
        count, corrupt = len(micro_batches), []
        means: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.job.device))
        while micro_batches:
            batch = micro_batches.pop(0)
            loss, measures = self.task.loss(self._network, batch)
            self.watch.switch("backbone")
            self.engine.backward(loss)
            corrupt += batch.broken
            for name, value in {"loss": loss, **measures}.items():
                means[name] += value.detach() / count
        return means, corrupt

    def _abandon(self) -> None:
        """Roll back to the end of the last step, which can then be saved."""
        self._intact = False
        self._fetched.clear()
        with suppress(Exception):  # as on a lost device, and the first error says more
            self.engine.abandon()
            for optimizer in self.task.optimizers:
                optimizer.zero_grad()
            self._intact = True

    def _network(self, *inputs: Any) -> Any:
        self.watch.switch("backbone")
        outputs = self.engine(*inputs)
        self.watch.switch("head")
        return outputs

    def _apply(self, lr: float, non_finite: Tensor, diverged: Tensor) -> Tensor:
        self.watch.switch("backbone")
        applied = self.engine.step(lr, non_finite, diverged)
        self.watch.switch("head")
        for optimizer in self.task.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step(skip=~applied)
            optimizer.zero_grad()
        return applied

    def _seed_dropout(self, step: int) -> None:
        """Seed the RNG from the step and the rank, so that a checkpoint needs no RNG state."""
        key = f"{self.config.seed} {step} {self.job.rank}".encode()
        seed = int.from_bytes(hashlib.blake2b(key, digest_size=7).digest())
        torch.default_generator.manual_seed(seed)
        if self.job.device.type == "cuda":
            torch.cuda.manual_seed(seed)
