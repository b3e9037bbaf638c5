"""The model parallel layout: each rank's classes, and the collectives. At world size 1 these do nothing."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Newer versions of torch renamed these two, and warn about the older names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Ranks:
    """This process's place in a process group, with the collectives that the head uses."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank = dist.get_rank(group) if dist.is_initialized() else 0
        self.world_size = dist.get_world_size(group) if dist.is_initialized() else 1

    def shard(self, num_classes: int) -> range:
        """Return this rank's classes. The first ranks take one more when the count does not divide."""
        each, left_over = divmod(num_classes, self.world_size)
        start = self.rank * each + min(self.rank, left_over)
        return range(start, start + each + (self.rank < left_over))

    def all_gather(self, rows: Tensor) -> Tensor:
        if self.world_size == 1:
            return rows
        everything = rows.new_empty(self.world_size * len(rows), *rows.shape[1:])
        _all_gather(everything, rows.contiguous(), group=self.group)
        return everything

    def sum(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values, group=self.group)
        return values

    def max(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, group=self.group)
        return values

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        if self.world_size == 1:
            return rows
        own = rows.new_empty(len(rows) // self.world_size, *rows.shape[1:])
        _reduce_scatter(own, rows, group=self.group)
        return own

    def own_rows(self, rows: Tensor) -> Tensor:
        """Return this rank's part of rows that all ranks have. The backward pass is a collective."""
        return rows if self.world_size == 1 else _OwnRows.apply(rows, self)

    def require_equal_batches(self, batch: Tensor) -> None:
        """Raise on all ranks if their batches differ in size. On a GPU it does nothing, to avoid a stall."""
        if self.world_size > 1 and batch.is_cpu:
            sizes = self.all_gather(torch.tensor([len(batch)])).tolist()
            if len(set(sizes)) > 1:
                raise ValueError(
                    f"every rank must bring an equal batch, but their sizes are {sizes}. "
                    "Drop or fill up the last batch of an epoch."
                )


class _OwnRows(torch.autograd.Function):
    """Takes this rank's rows, and gathers all ranks' gradients in the backward pass.

    Every rank holds classes that every sample touches, so it needs the gradients of all samples.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return rows.chunk(ranks.world_size)[ranks.rank].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.all_gather(grad) / ctx.ranks.world_size, None
