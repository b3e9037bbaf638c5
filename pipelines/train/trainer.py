"""One optimiser step of a Task, and everything that a step depends on, to save and to restore."""

import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checkpoints.checkpoint import NETWORK, OPTIMIZER, SHARED, Progress, Saved, own_files
from ..runtime.errors import InputError
from ..runtime.job import Job
from .engine.deepspeed_engine import Engine
from .saver import Saver
from .schedule import Schedule
from .settings import RunConfig, TrainSettings, in_steps
from .stopwatch import Stopwatch
from .task import Task

log = logging.getLogger(__name__)

MAX_EPOCHS_PER_STEP, LARGE_BATCH = 10, 8192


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


def micro_batch(settings: TrainSettings, world_size: int) -> int:
    """The global size of one micro-batch."""
    parts = settings.accumulate * world_size
    if settings.batch % parts:
        raise InputError(
            f"train.batch: {settings.batch} samples do not split evenly over {world_size} ranks and "
            f"{settings.accumulate} micro-batches. Use a multiple of {parts}, or another world size."
        )
    return settings.batch // settings.accumulate


def check_batch_against(images: int, settings: TrainSettings) -> None:
    """A usual batch may exceed a set that is only for trying things out. A huge one is a mistake."""
    if settings.batch > max(MAX_EPOCHS_PER_STEP * images, LARGE_BATCH):
        raise InputError(
            f"train.batch: {settings.batch:,} would show each of the {images:,} images of data.train "
            f"{settings.batch // images:,} times in one step. Lower it, or give more data."
        )


class Trainer:
    def __init__(self, task: Task, config: RunConfig, job: Job, resumed: Saved | None = None) -> None:
        self.task, self.config, self.job = task, config, job
        self.progress = (
            resumed.progress.model_copy() if resumed else Progress(inherited=config.inherits_weights())
        )
        self.schedule = Schedule.of(config.train, task.samples_per_epoch, self.progress)
        self.progress.schedule_batch = self.schedule.batch
        steps_left = self.schedule.steps_left(self.progress, config.train.batch)
        self.total_steps = self.progress.step + max(0, steps_left)
        self._frozen_until = in_steps(config.frozen_span(), self.schedule.length)
        if self._frozen_until >= self.schedule.length:
            log.warning("The network is frozen for all %d steps, so it will not change.", self.total_steps)
        if resumed:  # before the engine, which under ZeRO takes its own copy of the weights
            task.network.load_state_dict(resumed.read(NETWORK))
            resumed.fill(task.state())
            task.restore(resumed.read(SHARED), resumed.world_size != job.world_size)
        self.engine = Engine(task.network.train(), config.train, job)
        if resumed:
            self.engine.load_optimizer_state(resumed.read(OPTIMIZER))
        self.saver = Saver(config, self.progress, job)
        self.watch = Stopwatch(job.device)
        self.intact = True
        """False after a failure in the midst of an update."""
        self._fetched: list[Any] = []
        self._data_error: Exception | None = None

    def close(self) -> None:
        self.saver.close()
        self.engine.close()

    def step(self, batches: Iterator[Any]) -> Step:
        started, progress, position = perf_counter(), self.progress, self.schedule.position(self.progress)
        self.engine.freeze(position < self._frozen_until)
        self.task.follow_schedule(self.schedule.length, position - progress.step)
        waited = 0.0
        if not self._fetched:
            waited += self._fetch(batches)
            self.raise_data_error()
        try:
            measures, corrupt = self._accumulate()
        except Exception:
            self._abandon()
            raise
        self.intact = False
        # A step ahead, so that the exchange can tell all ranks before they enter a step that one cannot take.
        if progress.step + 1 != self.total_steps:
            waited += self._fetch(batches)

        # One exchange tells every rank what the others know. It is the step's one wait for the device.
        waits = [waited * (rank == self.job.rank) for rank in range(self.job.world_size)]
        io_failed = self._data_error is not None or self.saver.failed
        flags = torch.tensor([self.job.should_stop(), io_failed, self.saver.is_overdue, len(corrupt), *waits])
        self.watch.switch("backbone")
        on_device = torch.stack([self.engine.clip().float(), *measures.values()])
        self.watch.switch("waiting")
        summed = self.job.sum(torch.cat([flags.to(self.job.device, non_blocking=True), on_device])).tolist()
        stops, io_failures, overdue, any_corrupt, *waits = summed[: len(flags)]
        non_finite, *sums = summed[len(flags) :]
        means = {name: total / self.job.world_size for name, total in zip(measures, sums, strict=True)}

        lr = self.config.train.learning_rate(position, self.schedule.length)
        applied = self._apply(lr, non_finite > 0)
        overflowed = not applied and self.engine.overflowed
        progress.step += 1
        progress.samples += self.config.train.batch
        progress.skipped += not (applied or overflowed)
        if math.isfinite(means["loss"]):
            progress.loss = means["loss"]
        self.intact = True
        scale = self.engine.loss_scale
        return Step(
            measures={**means, "lr": lr} | ({} if scale is None else {"loss_scale": scale}),
            applied=applied,
            stop=stops > 0,
            save_due=overdue > 0 or self.saver.is_due,
            any_corrupt=any_corrupt > 0,
            own_corrupt=corrupt,
            seconds=perf_counter() - started,
            seconds_waiting=max(waits),
            overflowed=overflowed,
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
            return self.task.validate()

    def save(self, background: bool = False) -> None:
        self.watch.switch("saving")
        state = self.task.state()
        whole = {
            NETWORK: self.task.network.state_dict(),
            OPTIMIZER: self.engine.optimizer_state(),
            SHARED: state.shared,
        }
        self.saver.save(own_files(whole, state, self.job), self.task.fingerprint, background)

    def _fetch(self, batches: Iterator[Any]) -> float:
        """All micro-batches of a step. It returns the seconds that it waited."""
        self.watch.switch("data")
        asked = perf_counter()
        try:
            self._fetched = [next(batches) for _ in range(self.config.train.accumulate)]
        except Exception as error:
            self._data_error = error
        return perf_counter() - asked

    def _accumulate(self) -> tuple[dict[str, Tensor], list[str]]:
        """The mean measures and the corrupt samples of the fetched micro-batches."""
        self._seed_dropout()
        count, corrupt = len(self._fetched), []
        means: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.job.device))
        while self._fetched:
            batch = self._fetched.pop(0)
            loss, measures = self.task.loss(self._network, batch)
            self.watch.switch("backbone")
            self.engine.backward(loss)
            corrupt += batch.broken
            for name, value in {"loss": loss, **measures}.items():
                means[name] += value.detach() / count
        return means, corrupt

    def _abandon(self) -> None:
        """Roll back to the end of the last step, which can then be saved."""
        self.intact, self._fetched = False, []
        with suppress(Exception):  # as on a lost device, and the first error says more
            self.engine.abandon()
            for optimizer in self.task.optimizers:
                optimizer.zero_grad()
            self.intact = True

    def _network(self, *inputs: Any) -> Any:
        self.watch.switch("backbone")
        outputs = self.engine(*inputs)
        self.watch.switch("head")
        return outputs

    def _apply(self, lr: float, non_finite: bool) -> bool:
        self.watch.switch("backbone")
        applied = self.engine.step(lr, non_finite)
        self.watch.switch("head")
        for optimizer in self.task.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            if applied:
                optimizer.step()
            optimizer.zero_grad()
        return applied

    def _seed_dropout(self) -> None:
        """Seed the RNG from the step and the rank, so that a checkpoint needs no RNG state."""
        key = f"{self.config.seed} {self.progress.step} {self.job.rank}".encode()
        seed = int.from_bytes(hashlib.blake2b(key, digest_size=7).digest())
        torch.default_generator.manual_seed(seed)
        if self.job.device.type == "cuda":
            torch.cuda.manual_seed(seed)
