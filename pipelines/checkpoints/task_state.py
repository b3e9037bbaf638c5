"""The part of a checkpoint that belongs to the task."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class TaskState(NamedTuple):
    """What a checkpoint holds besides the network and its optimiser."""

    shared: dict[str, Tensor]
    """The same on every rank."""
    rows: range
    """This rank's part of the tables in `sharded`."""
    sharded: dict[str, Tensor]
    """The live tensors, with an entry for each of `rows`. Loading fills them in place."""
