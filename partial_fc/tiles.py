"""The algorithm on one rank: a batch's scores tile by tile, and then each tile's weight gradient.

With g the logit gradients, x the normalised embeddings and w a tile's normalised centres, a step is three
matrix products: the logits x wᵀ and the embedding gradient g w in the forward pass, and the weight gradient
gᵀ x in the update.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .kernels import LOWEST_SHIFT, MASKED, Kernels, Lag, Running, TargetClasses, Tile, Upstream
from .rounding import working_dtype
from .sampling import Sample, first_occurrence
from .workspace import Scratch, Workspace

# Matrix products and loads are fastest on rows that start at a multiple of this many elements.
ALIGNMENT = 16
# Sums in a float16 matrix product are kept below this. The type's largest value is 65,504.
FLOAT16_LIMIT = 49152


def default_tile_rows(batch: int, *, on_cpu: bool) -> int:
    """Return the classes in a tile: enough to hide the launch overhead, but fewer in a huge batch."""
    rows, max_logits = (4096, 1 << 22) if on_cpu else (32768, 1 << 28)
    return min(rows, max(256, max_logits // batch // ALIGNMENT * ALIGNMENT))


@dataclass(frozen=True)
class KernelContext:
    """What every tile of a head shares: the kernels, their memory and the dtype of the matrix products."""

    kernels: Kernels
    scratch: Scratch
    workspace: Workspace
    dtype: torch.dtype
    tile_rows: int


class Scores:
    """One global batch, scored against the sampled classes of this rank's shard."""

    def __init__(
        self,
        context: KernelContext,
        weight: Tensor,
        lag: Lag | None,
        sample: Sample,
        unit: Tensor,
        scale: float,
        targets: TargetClasses,
    ) -> None:
        self.context, self.weight, self.lag, self.sample = context, weight, lag, sample
        self.scale, self.targets, self.target_logit, boost = scale, targets, targets.logit, targets.boost
        self.exact = (unit * scale).contiguous()
        self.scaled = self.exact.to(context.dtype)
        self._float16, self._max_derivative = context.dtype == torch.float16, 1 + (boost.gain if boost else 0)
        # In a float16 tile, a sample's logit gradients sum to at most its classes times that derivative.
        max_rows = max(1, int(FLOAT16_LIMIT / self._max_derivative)) if self._float16 else context.tile_rows
        self.tiles = _split_into_tiles(sample, min(context.tile_rows, max_rows))
        self.kept: dict[int, tuple[Tensor, Tensor]] = {}  # first slot -> logit gradients and their shift

    def forward(self, *, with_embedding_grad: bool, keep_tiles: bool) -> tuple[Running, Tensor | None]:
        """Return the softmax statistics and, on request, their total's gradient by the scaled embeddings."""
        running, scratch, workspace = self._empty_softmax(), self.context.scratch, self.context.workspace
        embedding_grad = (
            torch.zeros_like(self.scaled, dtype=self.target_logit.dtype) if with_embedding_grad else None
        )
        for tile in self.tiles:
            loan = workspace.lend(self._padded_shape(tile), self.context.dtype) if keep_tiles else None
            logit_grads = self._scratch_logits(tile) if loan is None else loan[:, : tile.size]
            rows, rescale, shift = self._score_tile(tile, running, logit_grads)
            if loan is not None:
                self.kept[tile.start] = loan, shift
            if embedding_grad is not None:
                product = torch.mm(
                    logit_grads, rows, out=scratch("product", embedding_grad.shape, rows.dtype)
                )
                if product.is_cpu:  # there a sum of mixed types would allocate its own wider copy
                    product = scratch("product", embedding_grad.shape, embedding_grad.dtype).copy_(product)
                if self._float16:
                    embedding_grad.mul_(rescale[:, None]).addcmul_(
                        product, (shift - running.maximum).exp_()[:, None]
                    )
                else:
                    torch.addcmul(product, embedding_grad, rescale[:, None], out=embedding_grad)
        return running, embedding_grad

    def gradients(self, total: Tensor, up: Upstream) -> Iterator[Tensor]:
        """Yield the gradient of each tile's normalised rows, in a buffer that the next one overwrites.

        A tile that was not kept is scored again from the same running maximum, which gives the same bits.
        """
        if self._float16:
            shrink = self._gradient_bound(total, up) / FLOAT16_LIMIT
            up = up._replace(total_grad=up.total_grad / shrink, target_grad=up.target_grad / shrink)
        running, shift, weighted = None, self.target_logit, torch.empty_like(self.scaled)
        for tile in self.tiles:
            if tile.start in self.kept:
                loan, shift = self.kept[tile.start]
                logit_grads = loan[:, : tile.size]
            else:
                running, logit_grads = running or self._empty_softmax(), self._scratch_logits(tile)
                running.maximum.copy_(shift)
                shift = self._score_tile(tile, running, logit_grads)[2]
            self.context.kernels.apply_upstream(logit_grads, shift, tile, up, weighted)
            product = torch.mm(logit_grads.T, weighted, out=self._scratch_rows(tile))
            if self._float16:
                wide = self.context.scratch("wide", product.shape, shrink.dtype)
                product = torch.mul(product, shrink, out=wide)
            yield product

    def _gradient_bound(self, total: Tensor, up: Upstream) -> Tensor:
        """Return a bound on every entry of a normalised row's gradient, and on every partial sum of it."""
        others = up.total_grad.abs() * (total + math.exp(LOWEST_SHIFT)) * self._max_derivative
        # It keeps a dimension, or multiplying float16 by it would give float16.
        return ((others + up.target_grad.abs()).sum(0, keepdim=True) * self.scale).clamp_min(1e-30)

    def _score_tile(self, tile: Tile, running: Running, out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Add a tile to `running`, and write its logit gradients to `out`.

        Return its normalised rows, and the rescaling factor and shift of `Kernels.exponentiate`.
        """
        rows, kernels = self._scratch_rows(tile), self.context.kernels
        kernels.gather(self.weight, self.lag, tile, rows)
        torch.mm(self.scaled, rows.T, out=out)
        return rows, *kernels.exponentiate(out, tile, self.targets, running)

    def _empty_softmax(self) -> Running:
        """Return the online softmax before any tile."""
        target_logit = self.target_logit
        counts = torch.zeros_like(target_logit, dtype=torch.int64)
        return Running(
            torch.full_like(target_logit, MASKED),
            target_logit.clone(),
            torch.zeros_like(target_logit),
            counts,
        )

    def _padded_shape(self, tile: Tile) -> tuple[int, int]:
        """Return the shape of a tile's logits, with each row padded to ALIGNMENT."""
        return len(self.scaled), tile.size + -tile.size % ALIGNMENT

    def _scratch_logits(self, tile: Tile) -> Tensor:
        return self.context.scratch("logits", self._padded_shape(tile), self.context.dtype)[:, : tile.size]

    def _scratch_rows(self, tile: Tile) -> Tensor:
        return self.context.scratch("rows", (tile.size, self.weight.shape[1]), self.context.dtype)


class Pending(NamedTuple):
    """What `backward` leaves for the optimiser: the scores, and the gradients of their two results."""

    scores: Scores
    maximum: Tensor
    total: Tensor
    total_grad: Tensor
    cosine_grad: Tensor

    def gradients(self, grad_scale: Tensor | float) -> Iterator[Tensor]:
        """Yield the gradient of each tile's normalised rows, divided by `grad_scale`."""
        scores, dtype = self.scores, self.maximum.dtype
        total_grad = (self.total_grad / grad_scale).to(dtype)
        target_grad = (self.cosine_grad / (grad_scale * scores.scale)).to(dtype)
        up = Upstream(scores.sample.target_slots, self.maximum, total_grad, target_grad, scores.exact)
        return scores.gradients(self.total, up)


def weight_gradients(
    pending: Sequence[Pending], grad_scale: Tensor | float = 1.0
) -> Iterator[tuple[Tile, Tensor]]:
    """Yield tiles that hold each sampled row once, with their normalised rows' gradient over `pending`.

    The caller may update a tile's rows as soon as it has them: nothing later depends on those rows.
    """
    streams, batches = [p.gradients(grad_scale) for p in pending], [p.scores for p in pending]
    if len(batches) == 1:
        yield from zip(batches[0].tiles, streams[0], strict=True)
        return

    # Gradient accumulation: a step's micro-batches draw the same rows, so all but their last tiles line up.
    context, weight = batches[0].context, batches[0].weight
    shared = min(scores.sample.shared for scores in batches)
    common = 0
    for tiles in zip(*(scores.tiles for scores in batches), strict=False):
        if any(tile.size != tiles[0].size or tile.start + tile.size > shared for tile in tiles):
            break
        total = context.scratch("sum", (tiles[0].size, weight.shape[1]), working_dtype(weight)).zero_()
        for stream in streams:
            total.add_(next(stream))
        yield tiles[0], total
        common += 1
    rest = [
        (tile, stream)
        for scores, stream in zip(batches, streams, strict=True)
        for tile in scores.tiles[common:]
    ]
    if rest:
        yield from _sum_overlapping(rest, weight, context.tile_rows)


def _sum_overlapping(
    parts: list[tuple[Tile, Iterator[Tensor]]], weight: Tensor, tile_rows: int
) -> Iterator[tuple[Tile, Tensor]]:
    """Add up the gradients of tiles that may have rows in common, and yield each row once."""
    ids = torch.cat([tile.ids for tile, _ in parts if tile.ids is not None])
    active = torch.cat(
        [ids.new_ones(t.size, dtype=torch.bool) if t.active is None else t.active for t, _ in parts]
    )
    first = first_occurrence(torch.where(active, ids, -1))
    total = weight.new_zeros(len(ids), weight.shape[1], dtype=working_dtype(weight))
    for (_, stream), places in zip(parts, first.split([tile.size for tile, _ in parts]), strict=True):
        total.index_add_(0, places, next(stream).to(total.dtype))
    active &= first == torch.arange(len(ids), device=ids.device)
    for tile in _split_into_tiles(Sample(len(ids), ids, active, 0, first), tile_rows):
        yield tile, total[tile.start : tile.start + tile.size]


def _split_into_tiles(sample: Sample, tile_rows: int) -> list[Tile]:
    """Cut a sample's slots into tiles. None holds both shared slots and others."""
    edges = [*range(0, sample.shared, tile_rows), *range(sample.shared, sample.size, tile_rows), sample.size]
    return [
        Tile(
            start, stop - start, *(None if x is None else x[start:stop] for x in (sample.ids, sample.active))
        )
        for start, stop in pairwise(edges)
    ]
