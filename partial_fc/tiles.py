"""The algorithm on one rank: a batch's scores tile by tile, and then each tile's weight gradient.

With g the logit gradient, x the unit embeddings and w a tile's unit rows, a step is three products:
the logits x wᵀ and the embedding gradient g w in the forward pass, the weight gradient gᵀ x in the update.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .kernels import ABSENT, LOWEST_LEVEL, Boost, Kernels, Lag, Running, Tile, Upstream
from .sampling import Sample, first_occurrence
from .workspace import Scratch, Workspace

# Matrix products and loads are fastest on rows that start at a multiple of so many numbers.
ALIGNMENT = 16
# What the sums in a float16 product are kept below. The type ends at 65,504.
HALF_LIMIT = 49152


def default_tile_rows(batch: int, *, on_cpu: bool) -> int:
    """Enough to outlast the Python that launches a tile, but with a bound on its logits in a huge batch."""
    rows, most_logits = (4096, 1 << 22) if on_cpu else (32768, 1 << 28)
    return min(rows, max(256, most_logits // batch // ALIGNMENT * ALIGNMENT))


@dataclass(frozen=True)
class Bench:
    """Where tiles are worked on: the kernels, their memory and the type of the products."""

    kernels: Kernels
    scratch: Scratch
    workspace: Workspace
    dtype: torch.dtype
    tile_rows: int


class Scores:
    """One global batch against one sample of a shard."""

    def __init__(
        self,
        bench: Bench,
        weight: Tensor,
        lag: Lag | None,
        sample: Sample,
        unit: Tensor,
        scale: float,
        bar: Tensor,
        boost: Boost | None,
    ) -> None:
        self.bench, self.weight, self.lag, self.sample = bench, weight, lag, sample
        self.scale, self.bar, self.boost = scale, bar, boost
        self.exact = (unit * scale).contiguous()
        self.scaled = self.exact.to(bench.dtype)
        self._half, self._steepest = bench.dtype == torch.float16, 1 + (boost.gain if boost else 0)
        # A sample's slopes in a float16 tile add up to at most its rows times the steepest.
        most_rows = max(1, int(HALF_LIMIT / self._steepest)) if self._half else bench.tile_rows
        self.tiles = _cut(sample, min(bench.tile_rows, most_rows))
        self.kept: dict[int, tuple[Tensor, Tensor]] = {}  # first slot -> slopes, and their level

    def forward(self, *, pull: bool, keep: bool) -> tuple[Running, Tensor | None]:
        """The statistics, and if `pull`, the derivative of their total by the scaled embeddings."""
        running, scratch = self._start(), self.bench.scratch
        pulled = torch.zeros_like(self.scaled, dtype=self.bar.dtype) if pull else None
        for tile in self.tiles:
            loan = self.bench.workspace.lend(self._padded(tile), self.bench.dtype) if keep else None
            slopes = self._spare(tile) if loan is None else loan[:, : tile.size]
            rows, rescale, level = self._score(tile, running, slopes)
            if loan is not None:
                self.kept[tile.start] = loan, level
            if pulled is not None:
                product = torch.mm(slopes, rows, out=scratch("pull", pulled.shape, rows.dtype))
                if product.is_cpu:  # there a sum of mixed types would allocate its own wider copy
                    product = scratch("pull", pulled.shape, pulled.dtype).copy_(product)
                if self._half:
                    pulled.mul_(rescale[:, None]).addcmul_(product, (level - running.peak).exp_()[:, None])
                else:
                    torch.addcmul(product, pulled, rescale[:, None], out=pulled)
        return running, pulled

    def gradients(self, total: Tensor, up: Upstream) -> Iterator[Tensor]:
        """The gradient of each tile's unit rows in turn, in a buffer that the next one overwrites.

        A tile that was not kept is scored again from the same peak, which gives the same bits.
        """
        if self._half:
            shrink = self._largest_gradient(total, up) / HALF_LIMIT
            up = Upstream(up.peak, up.total_grad / shrink, up.target_grad / shrink)
        running, level, weighed = None, self.bar, torch.empty_like(self.scaled)
        for tile in self.tiles:
            if tile.start in self.kept:
                loan, level = self.kept[tile.start]
                slopes = loan[:, : tile.size]
            else:
                running, slopes = running or self._start(), self._spare(tile)
                running.peak.copy_(level)
                level = self._score(tile, running, slopes)[2]
            self.bench.kernels.weigh(slopes, level, tile, self.sample.targets, up, self.exact, weighed)
            product = torch.mm(slopes.T, weighed, out=self._rows(tile))
            if self._half:
                wide = self.bench.scratch("wide", product.shape, shrink.dtype)
                product = torch.mul(product, shrink, out=wide)
            yield product

    def _largest_gradient(self, total: Tensor, up: Upstream) -> Tensor:
        """A bound on every entry of a unit row's gradient, and on every partial sum on the way to it."""
        others = up.total_grad.abs() * (total + math.exp(LOWEST_LEVEL)) * self._steepest
        # It keeps a dimension, or multiplying float16 by it would give float16.
        return ((others + up.target_grad.abs()).sum(0, keepdim=True) * self.scale).clamp_min(1e-30)

    def _score(self, tile: Tile, running: Running, out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, kernels = self._rows(tile), self.bench.kernels
        kernels.gather(self.weight, self.lag, tile, rows)
        torch.mm(self.scaled, rows.T, out=out)
        return rows, *kernels.exponentiate(out, tile, self.sample.targets, self.bar, self.boost, running)

    def _start(self) -> Running:
        bar = self.bar
        counts = torch.zeros_like(bar, dtype=torch.int64)
        return Running(torch.full_like(bar, ABSENT), bar.clone(), torch.zeros_like(bar), counts)

    def _padded(self, tile: Tile) -> tuple[int, int]:
        return len(self.scaled), tile.size + -tile.size % ALIGNMENT

    def _spare(self, tile: Tile) -> Tensor:
        return self.bench.scratch("logits", self._padded(tile), self.bench.dtype)[:, : tile.size]

    def _rows(self, tile: Tile) -> Tensor:
        return self.bench.scratch("rows", (tile.size, self.weight.shape[1]), self.bench.dtype)


class Pending(NamedTuple):
    """What `backward` leaves for the optimiser: the scores, and the gradients of their two results."""

    scores: Scores
    peak: Tensor
    total: Tensor
    total_grad: Tensor
    cosine_grad: Tensor

    def gradients(self, grad_scale: Tensor | float) -> Iterator[Tensor]:
        grads = self.total_grad / grad_scale, self.cosine_grad / (grad_scale * self.scores.scale)
        return self.scores.gradients(self.total, Upstream(self.peak, *(g.to(self.peak.dtype) for g in grads)))


def weight_gradients(
    pending: Sequence[Pending], grad_scale: Tensor | float = 1.0
) -> Iterator[tuple[Tile, Tensor]]:
    """Tiles that hold each sampled row once, with the gradient of their unit rows summed over `pending`.

    The caller may update a tile's rows as soon as it has them: nothing later depends on those rows.
    """
    streams, batches = [p.gradients(grad_scale) for p in pending], [p.scores for p in pending]
    if len(batches) == 1:
        yield from zip(batches[0].tiles, streams[0], strict=True)
        return

    # The micro-batches of a step draw the same rows, so all but their last tiles line up.
    bench, weight = batches[0].bench, batches[0].weight
    shared = min(scores.sample.shared for scores in batches)
    common = 0
    for tiles in zip(*(scores.tiles for scores in batches), strict=False):
        if any(tile.size != tiles[0].size or tile.start + tile.size > shared for tile in tiles):
            break
        total = bench.scratch("sum", (tiles[0].size, weight.shape[1]), weight.dtype).zero_()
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
        yield from _merged(rest, weight, bench.tile_rows)


def _merged(
    parts: list[tuple[Tile, Iterator[Tensor]]], weight: Tensor, tile_rows: int
) -> Iterator[tuple[Tile, Tensor]]:
    """Add up tiles that may have rows in common."""
    ids = torch.cat([tile.ids for tile, _ in parts if tile.ids is not None])
    active = torch.cat(
        [ids.new_ones(t.size, dtype=torch.bool) if t.active is None else t.active for t, _ in parts]
    )
    first = first_occurrence(torch.where(active, ids, -1))
    total = weight.new_zeros(len(ids), weight.shape[1])
    for (_, stream), places in zip(parts, first.split([tile.size for tile, _ in parts]), strict=True):
        total.index_add_(0, places, next(stream).to(total.dtype))
    active &= first == torch.arange(len(ids), device=ids.device)
    for tile in _cut(Sample(len(ids), ids, active, 0, first), tile_rows):
        yield tile, total[tile.start : tile.start + tile.size]


def _cut(sample: Sample, tile_rows: int) -> list[Tile]:
    """Tiles over the sample's slots. None holds both shared slots and others."""
    edges = [*range(0, sample.shared, tile_rows), *range(sample.shared, sample.size, tile_rows), sample.size]
    return [
        Tile(
            start, stop - start, *(None if x is None else x[start:stop] for x in (sample.ids, sample.active))
        )
        for start, stop in pairwise(edges)
    ]
