"""A process's place among the ranks of one job."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .errors import SvfaceError
from .pulse import Pulse

T = TypeVar("T")


def default_device(local_rank: int = 0) -> torch.device:
    return torch.device("cuda", local_rank) if torch.cuda.is_available() else torch.device("cpu")


@dataclass(frozen=True)
class Job:
    """One rank by default. With more, torch's default process group must already join them."""

    rank: int = 0
    world_size: int = 1
    device: torch.device = field(default_factory=default_device)
    should_stop: Callable[[], bool] = lambda: False
    """Until the work first calls it there is nothing to save, and a signal ends the job at once."""
    pulse: Pulse = field(default_factory=Pulse)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Add a tensor on this job's device up over the ranks, in place."""
        if self.world_size > 1:
            with self.pulse.timed():
                dist.all_reduce(values)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        with self.pulse.timed():
            dist.all_gather_object(values, value)
        return values

    def on_all(self, work: Callable[[], T]) -> list[T]:
        """Run `work`, which holds no collective, on every rank and gather the results.

        If it fails with an explained error on any rank, all ranks raise that error, so none waits.
        """
        outcome: T | SvfaceError
        try:
            outcome = work()
        except SvfaceError as error:
            outcome = error
        results = []
        for result in self.gather(outcome):
            if isinstance(result, SvfaceError):
                raise result
            results.append(result)
        return results

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give all ranks its result or its explained error."""
        return self.on_all(lambda: [work()] if self.is_main else [])[0][0]
