"""Where the time of a real training step goes."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..data.dataset import open_dataset
from ..data.loader import Batch
from ..recognize.config import FaceConfig
from ..recognize.task import FaceTask
from ..runtime.job import Job
from ..train.trainer import Trainer, micro_batch
from . import meters

WARM_UP_STEPS = 5


@dataclass(frozen=True)
class TrainBench:
    samples_per_second: float
    """From steps without the stopwatch, which stalls a GPU."""
    seconds: dict[str, float]
    """A step's, averaged over the ranks. `waiting` is for other ranks, and the exchange of gradients."""


def bench_train(config: FaceConfig, steps: int, job: Job) -> TrainBench:
    """Take real steps, and write nothing."""
    size = micro_batch(config.train, job.world_size)
    dataset = open_dataset(config.data.train, config.data.exclude)
    long_enough = config.train.model_copy(update={"steps": WARM_UP_STEPS + 2 * steps})
    config = config.model_copy(update={"train": long_enough})
    task = _TimedTask(config, dataset, job)
    trainer = Trainer(task, config, job)
    with closing(task.batches(size, 0)) as batches:
        meters.seconds(lambda: trainer.step(batches), job.device, WARM_UP_STEPS)
        pace = config.train.batch / meters.seconds(lambda: trainer.step(batches), job.device, steps)

        watch = task.watch = _Stopwatch(job)
        head, trained = task.optimizers[0], [p for p in task.network.parameters() if p.requires_grad]
        with (
            torch.autograd.graph.register_multi_grad_hook(trained, lambda _: watch.switch("waiting")),
            register_optimizer_step_pre_hook(
                lambda it, *_: watch.switch("head" if it is head else "backbone")
            ),
        ):
            timed = watch.feed(batches)
            for _ in range(steps):
                trainer.step(timed)
            watch.switch("data")
    spent = job.gather(watch.spent)
    return TrainBench(
        pace, {part: sum(own[part] for own in spent) / len(spent) / steps for part in watch.spent}
    )


class _Stopwatch:
    """Charges all time to one part after another."""

    def __init__(self, job: Job) -> None:
        self.spent = dict.fromkeys(["data", "backbone", "head", "waiting"], 0.0)
        self._job, self._part, self._since = job, "data", meters.now(job.device)

    def switch(self, part: str) -> None:
        moment = meters.now(self._job.device)
        self.spent[self._part] += moment - self._since
        self._part, self._since = part, moment

    def feed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        while True:
            self.switch("data")
            batch = next(batches)
            self.switch("backbone")
            yield batch

    def around(self, network: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def forward(images: Tensor) -> Tensor:
            embeddings = network(images)
            embeddings.register_hook(lambda _: self.switch("backbone"))
            self.switch("waiting")
            self._job.sum(torch.zeros(1, device=self._job.device))  # or the head would seem to take the wait
            self.switch("head")
            return embeddings

        return forward


class _TimedTask(FaceTask):
    watch: _Stopwatch | None = None

    def loss(self, network: Callable[[Tensor], Tensor], batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        return super().loss(self.watch.around(network) if self.watch else network, batch)
