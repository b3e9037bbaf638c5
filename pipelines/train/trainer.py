"""One optimiser step of a Task, and everything that a step depends on, to save and to restore."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.errors import InputError
from ..runtime.job import Job
from . import checkpoint
from .checkpoint import NETWORK, OPTIMIZER, SHARED, Checkpoint, Manifest, Progress
from .engine import Engine
from .settings import RunConfig, TrainSettings
from .task import Task


class Step(NamedTuple):
    """What a step did. All but `own_broken` is the same on every rank."""

    measures: dict[str, float]
    applied: bool
    stop: bool
    any_broken: bool
    own_broken: list[str]
    seconds_waiting: float  # for data, averaged over the ranks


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
    def __init__(self, task: Task, config: RunConfig, job: Job, resumed: Checkpoint | None = None) -> None:
        self.task, self.config, self.job = task, config, job
        self.total_steps = config.train.total_steps(task.samples_per_epoch)
        self.progress = resumed.manifest.progress.model_copy() if resumed else Progress()
        if resumed:  # before the engine, which under ZeRO takes its own copy of the weights
            task.network.load_state_dict(resumed.read(NETWORK))
            resumed.fill(task.state())
            task.restore(resumed.read(SHARED), resumed.manifest.world_size != job.world_size)
        self.engine = Engine(task.network.train(), config.train, job)
        if resumed:
            self.engine.load_optimizer_state(resumed.read(OPTIMIZER))

    def step(self, batches: Iterator[Any]) -> Step:
        settings, job = self.config.train, self.job
        self._seed_dropout()
        sums: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=job.device))
        broken, waited = [], 0.0
        for _ in range(settings.accumulate):
            asked = time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter() - asked
            loss, measures = self.task.loss(self.engine, batch)
            self.engine.backward(loss)
            broken += batch.broken
            for name, value in {"loss": loss, **measures}.items():
                sums[name] += value.detach() / settings.accumulate

        # The step's one wait for the device.
        flags = torch.tensor([job.should_stop(), len(broken), waited]).to(job.device, non_blocking=True)
        shared = job.sum(torch.cat([flags, torch.stack(list(sums.values()))])) / job.world_size
        stop, any_broken, waited, *means = shared.tolist()

        lr = settings.rate(self.progress.step, self.total_steps)
        applied = self.engine.step(lr)
        for optimizer in self.task.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            if applied:
                optimizer.step()
            optimizer.zero_grad()
        self.progress.step += 1
        self.progress.samples += settings.batch
        return Step(
            dict(zip(sums, means, strict=True), lr=lr), applied, stop > 0, any_broken > 0, broken, waited
        )

    def validate(self) -> dict[str, float]:
        with self.engine.main_statistics():
            return self.task.validate()

    def save(self) -> None:
        state = self.task.state()
        manifest = Manifest(
            format=checkpoint.FORMAT,
            progress=self.progress,
            config=self.config.model_dump(mode="json"),
            fingerprint=self.task.fingerprint,
            world_size=self.job.world_size,
        )
        whole = {
            # Under ZeRO the weights are views of one buffer, which safetensors would refuse.
            NETWORK: {
                name: value.to("cpu", copy=True) for name, value in self.task.network.state_dict().items()
            },
            OPTIMIZER: self.engine.optimizer_state(),
            SHARED: state.shared,
        }
        checkpoint.save(self.config.out, manifest, whole, state, self.job)
        self.job.on_main(lambda: checkpoint.tidy(self.config.out, self.config.checkpoint.keep))

    def _seed_dropout(self) -> None:
        """So a checkpoint needs no generator's state."""
        key = f"{self.config.seed} {self.progress.step} {self.job.rank}".encode()
        seed = int.from_bytes(hashlib.blake2b(key, digest_size=7).digest())
        torch.default_generator.manual_seed(seed)
        if self.job.device.type == "cuda":
            torch.cuda.manual_seed(seed)
