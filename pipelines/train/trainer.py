"""One optimiser step of a Task, and everything that a step depends on, to save and to restore."""

import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from time import monotonic, perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.errors import InputError
from ..runtime.job import Job
from . import checkpoint, history
from .checkpoint import NETWORK, OPTIMIZER, SHARED, Manifest, Progress, Saved
from .engine import Engine
from .settings import RunConfig, TrainSettings, in_steps
from .stopwatch import Stopwatch
from .task import Task

log = logging.getLogger(__name__)


class Step(NamedTuple):
    """What a step did. All but `own_broken` and `seconds` is the same on every rank."""

    measures: dict[str, float]
    applied: bool
    stop: bool
    save_due: bool
    any_broken: bool
    own_broken: list[str]
    seconds: float
    seconds_waiting: float  # for data, on the rank that waited longest, which holds up the others


def micro_batch(settings: TrainSettings, world_size: int) -> int:
    """The global size of one micro-batch."""
    parts = settings.accumulate * world_size
    if settings.batch % parts:
        raise InputError(
            f"train.batch: {settings.batch} samples do not split evenly over {world_size} ranks and "
            f"{settings.accumulate} micro-batches. Use a multiple of {parts}, or another number of ranks."
        )
    return settings.batch // settings.accumulate


class Trainer:
    def __init__(self, task: Task, config: RunConfig, job: Job, resumed: Saved | None = None) -> None:
        self.task, self.config, self.job = task, config, job
        self.total_steps = config.train.total_steps(task.samples_per_epoch)
        self.progress = (
            resumed.progress.model_copy() if resumed else Progress(inherited=config.inherits_weights())
        )
        if in_steps(config.frozen_span(), self.total_steps) >= self.total_steps:
            log.warning("The network is frozen for all %d steps, so it will not change.", self.total_steps)
        if resumed:  # before the engine, which under ZeRO takes its own copy of the weights
            task.network.load_state_dict(resumed.read(NETWORK))
            resumed.fill(task.state())
            task.restore(resumed.read(SHARED), resumed.world_size != job.world_size)
        self.engine = Engine(task.network.train(), config.train, job)
        if resumed:
            self.engine.load_optimizer_state(resumed.read(OPTIMIZER))
        self._saved_step, self._saved_at = self.progress.step, monotonic()
        self.watch = Stopwatch(job.device)

    def step(self, batches: Iterator[Any]) -> Step:
        started, progress, saving = perf_counter(), self.progress, self.config.checkpoint
        self.engine.freeze(progress.step < in_steps(self.config.frozen_span(), self.total_steps))
        measures, broken, waited = self._accumulate(batches)

        # One exchange tells every rank what the others know. It is the step's one wait for the device.
        overdue = saving.minutes is not None and monotonic() - self._saved_at >= 60 * saving.minutes
        waits = [waited * (rank == self.job.rank) for rank in range(self.job.world_size)]
        flags = torch.tensor([self.job.should_stop(), overdue, len(broken), *waits])
        self.watch.switch("backbone")
        on_device = torch.stack([self.engine.clip().float(), *measures.values()])
        self.watch.switch("waiting")
        summed = self.job.sum(torch.cat([flags.to(self.job.device, non_blocking=True), on_device])).tolist()
        (stop, overdue, any_broken, *waits), (spoilt, *sums) = summed[: len(flags)], summed[len(flags) :]
        means = {name: total / self.job.world_size for name, total in zip(measures, sums, strict=True)}

        lr = self.config.train.rate(progress.step, self.total_steps)
        applied = self._apply(lr, spoilt > 0)
        progress.step += 1
        progress.samples += self.config.train.batch
        progress.skipped += not applied
        if math.isfinite(means["loss"]):
            progress.loss = means["loss"]
        return Step(
            measures={**means, "lr": lr},
            applied=applied,
            stop=stop > 0,
            save_due=overdue > 0 or progress.step // saving.every > self._saved_step // saving.every,
            any_broken=any_broken > 0,
            own_broken=broken,
            seconds=perf_counter() - started,
            seconds_waiting=max(waits),
        )

    def validate(self) -> dict[str, float]:
        self.watch.switch("validation")
        with self.engine.main_statistics():
            return self.task.validate()

    def save(self) -> None:
        self.watch.switch("saving")
        run, state, started = self.config.out, self.task.state(), monotonic()
        manifest = Manifest(
            progress=self.progress,
            config=self.config.model_dump(mode="json"),
            fingerprint=self.task.fingerprint,
            world_size=self.job.world_size,
        )
        whole = {
            NETWORK: self.task.network.state_dict(),
            OPTIMIZER: self.engine.optimizer_state(),
            SHARED: state.shared,
        }
        checkpoint.save(history.folder_of(run, self.progress.step), manifest, whole, state, self.job)
        self.job.on_main(lambda: history.tidy(run, self.config.checkpoint.keep, self.progress))
        self._saved_step, self._saved_at = self.progress.step, monotonic()
        log.info("Saved step %d in %.1f s.", self._saved_step, self._saved_at - started)

    def _accumulate(self, batches: Iterator[Any]) -> tuple[dict[str, Tensor], list[str], float]:
        """All micro-batches of a step: their mean measures, broken samples and seconds of waiting."""
        self._seed_dropout()
        count, broken, waited = self.config.train.accumulate, [], 0.0
        means: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.job.device))
        for _ in range(count):
            self.watch.switch("data")
            asked = perf_counter()
            batch = next(batches)
            waited += perf_counter() - asked
            loss, measures = self.task.loss(self._network, batch)
            self.watch.switch("backbone")
            self.engine.backward(loss)
            broken += batch.broken
            for name, value in {"loss": loss, **measures}.items():
                means[name] += value.detach() / count
        return means, broken, waited

    def _network(self, *inputs: Any) -> Any:
        self.watch.switch("backbone")
        outputs = self.engine(*inputs)
        self.watch.switch("head")
        return outputs

    def _apply(self, lr: float, spoilt: bool) -> bool:
        self.watch.switch("backbone")
        applied = self.engine.step(lr, spoilt)
        self.watch.switch("head")
        for optimizer in self.task.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            if applied:
                optimizer.step()
            optimizer.zero_grad()
        return applied

    def _seed_dropout(self) -> None:
        """So a checkpoint needs no generator's state."""
        key = f"{self.config.seed} {self.progress.step} {self.job.rank}".encode()
        seed = int.from_bytes(hashlib.blake2b(key, digest_size=7).digest())
        torch.default_generator.manual_seed(seed)
        if self.job.device.type == "cuda":
            torch.cuda.manual_seed(seed)
