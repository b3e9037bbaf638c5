"""A process's view of its job: rank, world size, device and a few collectives."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from .errors import FailedElsewhere, InputError, SvfaceError
from .hardware.device import Device, choose_device
from .heartbeat import Heartbeat

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

SHARED = "raised_on_all_ranks"


class _Failure(NamedTuple):
    error: SvfaceError


def default_device(local_rank: int = 0) -> torch.device:
    import torch

    return torch.device("cuda", local_rank) if torch.cuda.is_available() else torch.device("cpu")


@dataclass(frozen=True)
class Job:
    """This process's place among the ranks. Several must be joined by torch's default process group.

    Training takes the rank and the world size from that group where they are left out.
    """

    rank: int = 0
    world_size: int = 1
    device: torch.device = field(default_factory=default_device)
    should_stop: Callable[[], bool] = lambda: False
    """Until the work first calls it there is nothing to save, and a signal ends the job at once."""
    pulse: Heartbeat = field(default_factory=Heartbeat)

    @classmethod
    def without_torch(cls) -> Job:
        """Return a job of one rank on the CPU, for work that need not import torch."""
        return cls(device=cast("torch.device", Device("cpu")))

    @classmethod
    def alone(cls) -> Job:
        """Return a job of one rank, on a GPU if there is one. It imports torch only to look for that."""
        return cls(device=cast("torch.device", choose_device()))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Add a tensor on this job's device up over the ranks, in place."""
        if self.world_size > 1:
            import torch.distributed as dist

            with self.pulse.timed():
                dist.all_reduce(values)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order, on every rank."""
        values = self._exchange(value)
        for each in values:
            if isinstance(each, _Failure):
                raise self.shared(each.error)
        return values

    def on_all(self, work: Callable[[], T]) -> list[T]:
        """Run `work`, which holds no collective, on every rank and gather the results.

        If it fails with an explained error on any rank, all ranks raise that error, so none waits.
        """
        try:
            result = work()
        except SvfaceError as error:
            result = cast(T, _Failure(error))
        return self.gather(result)

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give all ranks its result or its explained error."""
        return self.on_all(lambda: [work()] if self.is_main else [])[0][0]

    def agreed(self, work: Callable[[], T], subject: object) -> T:
        """Return what `work` gives on every rank, and refuse results that differ between them."""
        first, *others = self.on_all(work)
        if any(other != first for other in others):
            text = f"{subject}: the ranks were given different options or files. Give all nodes the same."
            raise self.shared(InputError(text))
        return first

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Make any error on one rank end the block on all.

        The block may hold no collectives but the three above.

        The other ranks raise an explained error as it is, and an unexpected one as `FailedElsewhere`.
        """
        try:
            yield
        except Exception as error:
            if self.is_shared(error):
                raise
            if isinstance(error, SvfaceError):
                self.gather(_Failure(error))  # it raises the first rank's, so that all report the same
            cause = traceback.format_exception_only(error)[0].strip()
            self._exchange(_Failure(FailedElsewhere(f"Rank {self.rank} failed: {cause}")))
            self.shared(error)
            raise
        self.gather(None)

    def shared(self, error: Exception) -> Exception:
        """Mark an error that all ranks raise at the same point, so that they can still act together."""
        vars(error)[SHARED] = True
        return error

    def is_shared(self, error: Exception) -> bool:
        return self.world_size == 1 or SHARED in vars(error)

    def _exchange(self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.world_size
        with self.pulse.timed():
            dist.all_gather_object(values, value)
        return values
