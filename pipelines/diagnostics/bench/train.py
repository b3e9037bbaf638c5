"""How fast a real training step is, beside arcface_torch's, and where its time goes."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from ...data.loading.loader import Batch
from ...recognize.config import FaceConfig, InitSettings
from ...recognize.task import FaceTask
from ...recognize.training_data import open_training_data
from ...runtime.errors import InputError
from ...runtime.hardware.precision import resolve_precision
from ...runtime.job import Job
from ...runtime.progress import progress
from ...train.stopwatch import Stopwatch
from ...train.time_left import STEP_PARTS
from ...train.trainer import Trainer
from .. import meters
from . import baselines
from .peer_step import check_peer, peer_steps

WARM_UP_STEPS = {"cpu": 2, "cuda": 5}
ROUNDS = 5


@dataclass(frozen=True)
class PeerResult:
    name: str
    samples_per_second: float
    speedup: float
    """svface's speed over this one's: the median of the rounds."""
    speedups: list[float]


@dataclass(frozen=True)
class TrainBench:
    samples_per_second: float
    """The median of the rounds, from steps without the extra exchange that tells waiting from work."""
    seconds: dict[str, float]
    """The time of each part of a step, over all ranks. `waiting` includes the exchange of gradients."""
    precision: str
    mode: str
    first_step_seconds: float
    """The time of the first step, with any compilation."""
    skipped_share: float
    """The share of non-finite steps, which have no update and so seem faster."""
    peer: PeerResult | None


def bench_train(
    config: FaceConfig,
    steps: int,
    job: Job,
    *,
    peer: Path | None = None,
    baseline: bool = False,
    classes: int | None = None,
) -> TrainBench:
    """Time real training steps, and write nothing. `classes` gives the head more than the data has."""
    size, warm_up = config.train.micro_batch(job.world_size), WARM_UP_STEPS[job.device.type]
    if peer:
        peer = baselines.find_peer(peer)
    if peer or baseline:
        check_peer(config, peer, job)
    dataset = open_training_data(config, job)
    if classes and classes < dataset.num_classes:
        raise InputError(f"--classes: data.train has {dataset.num_classes:,}. Give at least that many.")
    dataset.num_classes = classes or dataset.num_classes
    total = 1 + warm_up + 2 * steps
    # A run's last steps launch and fetch nothing ahead, so none of the timed ones may be those.
    config = config.with_values({"train.steps": total + 3, "init": InitSettings()})
    config = config.with_values({"resize.sides": []})  # the peer has the full side too

    with ExitStack() as held:
        peers = []
        if peer or baseline:
            peers.append(held.enter_context(peer_steps(config, dataset.num_classes, peer, job)))
        task = _SynchronisedTask(config, dataset, job)
        trainer = Trainer(task, config, job)
        held.callback(trainer.close)
        batches = held.enter_context(closing(task.batches(size, 0)))
        advance = held.enter_context(progress("Timing", total, show=job.is_main))

        applied: list[bool] = []

        def step() -> None:
            applied.append(trainer.step(batches, look_ahead=bool(applied)).applied)
            advance(1)

        sides = [lambda count: meters.seconds(step, job.device, count), *peers]
        first, *_ = (side(1) for side in sides)
        for side in sides:
            side(warm_up)
        # The sides take turns, so that a busy spell of the machine slows both.
        counts = [len(range(turn, steps, ROUNDS)) for turn in range(min(ROUNDS, steps))]
        own, *others = zip(*([side(count) for side in sides] for count in counts), strict=True)
        parts = _time_parts(task, trainer, step, steps)

    result = None
    for seconds in others:
        ratios = [slow / fast for slow, fast in zip(seconds, own, strict=True)]
        name = "arcface_torch" if peer else "baseline"
        result = PeerResult(name, config.train.batch / median(seconds), median(ratios), ratios)
    precision = resolve_precision(config.train.precision, job.device)
    pace, skipped = config.train.batch / median(own), applied.count(False) / len(applied)
    return TrainBench(pace, parts, precision, trainer.engine.mode, first, skipped, result)


class _SynchronisedTask(FaceTask):
    """A task whose ranks, once it has a stopwatch, wait for each other before the head's time begins."""

    watch: Stopwatch | None = None

    def loss(self, network: Callable[[Tensor], Tensor], batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        embeddings = network(batch.images)
        if self.watch:
            self.watch.switch("waiting")
            self._job.sum(torch.zeros(1, device=self._job.device))
            self.watch.switch("head")
        return super().loss(lambda _: embeddings, batch)


def _time_parts(
    task: _SynchronisedTask, trainer: Trainer, step: Callable[[], None], steps: int
) -> dict[str, float]:
    watch = task.watch = trainer.watch
    trained = [parameter for parameter in task.network.parameters() if parameter.requires_grad]
    with torch.autograd.graph.register_multi_grad_hook(trained, lambda _: watch.switch("waiting")):
        watch.take()
        for _ in range(steps):
            step()
    spent = trainer.job.gather(watch.take())
    return {part: sum(own[part] for own in spent) / len(spent) / steps for part in STEP_PARTS}
