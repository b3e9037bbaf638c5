"""Where the time of a real training step goes."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.dataset import open_dataset
from ..data.loader import Batch
from ..recognize.config import FaceConfig, InitSettings
from ..recognize.task import FaceTask
from ..runtime.job import Job
from ..runtime.progress import progress
from ..train.stopwatch import Stopwatch
from ..train.trainer import Trainer, micro_batch
from . import meters

WARM_UP_STEPS = 5
PARTS = "data", "backbone", "head", "waiting"


@dataclass(frozen=True)
class TrainBench:
    samples_per_second: float
    """From steps without the extra exchange that tells waiting from work."""
    seconds: dict[str, float]
    """A step's, averaged over the ranks. `waiting` is for other ranks, and the exchange of gradients."""


def bench_train(config: FaceConfig, steps: int, job: Job) -> TrainBench:
    """Take real steps, and write nothing."""
    size = micro_batch(config.train, job.world_size)
    dataset = open_dataset(config.data.train, config.data.exclude)
    long_enough = config.train.model_copy(update={"steps": WARM_UP_STEPS + 2 * steps})
    config = config.model_copy(update={"train": long_enough, "init": InitSettings()})
    task = _MeetingTask(config, dataset, job)
    trainer = Trainer(task, config, job)
    with (
        closing(task.batches(size, 0)) as batches,
        progress("Timing", long_enough.steps, show=job.is_main) as advance,
    ):

        def step() -> None:
            trainer.step(batches)
            advance(1)

        meters.seconds(step, job.device, WARM_UP_STEPS)
        pace = config.train.batch / meters.seconds(step, job.device, steps)

        watch = task.watch = trainer.watch
        trained = [parameter for parameter in task.network.parameters() if parameter.requires_grad]
        with torch.autograd.graph.register_multi_grad_hook(trained, lambda _: watch.switch("waiting")):
            watch.take()
            for _ in range(steps):
                step()
    spent = job.gather(watch.take())
    return TrainBench(pace, {part: sum(own[part] for own in spent) / len(spent) / steps for part in PARTS})


class _MeetingTask(FaceTask):
    """With a stopwatch, the ranks meet before the head, which would otherwise seem to take their wait."""

    watch: Stopwatch | None = None

    def loss(self, network: Callable[[Tensor], Tensor], batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        embeddings = network(batch.images)
        if self.watch:
            self.watch.switch("waiting")
            self._job.sum(torch.zeros(1, device=self._job.device))
            self.watch.switch("head")
        return super().loss(lambda _: embeddings, batch)
