"""What the training loop needs from the thing it trains."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from ..checkpoints.checkpoint import Checkpoint, Progress, TaskState
from .settings import RunConfig

STRANGER_COSINE = "stranger_cosine"
"""The measure by which the loop sees that embeddings collapse, where a task gives it."""


class SkippingOptimizer(Protocol):
    """An optimiser whose step changes nothing where a flag on the device says so."""

    param_groups: list[dict[str, Any]]

    def step(self, *, skip: Tensor) -> None: ...

    def zero_grad(self) -> None: ...


class Task(Protocol):
    """What the loop trains. A class that inherits from it need not define the hooks that only `return`."""

    network: nn.Module
    """The data-parallel part, which the engine trains."""
    optimizers: Sequence[SkippingOptimizer] = ()
    """For parameters outside the network. They follow its learning rate, and skip the steps that it skips."""
    samples_per_epoch: int
    fingerprint: str
    """A digest that changes when the training data or its labels do."""
    validation_inputs: str = ""
    """The same for the validation sets, if `fingerprint` does not cover them."""

    def adopt(self, config: RunConfig) -> None:
        """Take over the config as `RunConfig.settled` resolved it, before the first step."""
        return

    def begin(self) -> Checkpoint | None:
        """On all ranks, in a run with no checkpoint: set the first weights, or give a state to resume."""
        return None

    def record_origin(self, progress: Progress) -> None:
        """On all ranks, at each start: note in `progress` and in the run folder what the run learns from."""
        return

    def follow_schedule(self, length: int, position: float, step: int) -> None:
        """Apply the schedule before a step, which is at `position` of `length` steps.

        `position` equals `step`, the count of those taken, until the batch size changes.
        """
        return

    def batches(self, size: int, start: int) -> Generator[Any, None, None]:
        """Yield this rank's part of endless global batches, after `start` samples.

        Each has an attribute `broken`, with a message for every sample that had to be replaced.
        """

    def loss(self, network: Callable[..., Any], batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a batch's loss and other measures. The loop averages them over ranks and micro-batches."""

    def validate(self, final: bool) -> dict[str, float]:
        """Return a score for each validation set. All ranks call it, and it changes no training state.

        It may use mixed precision, unless the weights are the `final` ones.
        Its only collectives are `Job.gather` and `Job.on_all`. A long one raises `Stopped` when it should.
        """

    def state(self) -> TaskState: ...

    def restore(self, shared: dict[str, Tensor], resharded: bool) -> None:
        """Finish loading, once the sharded tensors are filled. `resharded`: the world size has changed."""
