"""Lazy SGD: the exact update of the rows that were not sampled, deferred until they are next needed.

A row with no gradient still moves, through momentum and weight decay, but linearly: idle steps multiply
its (weight, momentum) by one 2x2 matrix. A ring buffer holds that matrix for each of the latest steps. Prefix
products would need inverses, which do not exist in floating point after a few hundred steps.
"""

import torch
from torch import Tensor

from .kernels import Kernels, Lag, SgdStep, Tile
from .rounding import RoundingKeys
from .torch_kernels import TorchKernels, catch_up_matrices, write

RING_SIZE = 1024
ROWS_AT_ONCE = 8192


def identity_ring(device: torch.device) -> Tensor:
    """Return the ring of catch-up matrices for a head in which no row lags."""
    return torch.eye(2, dtype=torch.float64, device=device).repeat(RING_SIZE, 1, 1)


def advance_ring(lag: Lag, step: SgdStep, applied: Tensor | None) -> None:
    """Add a step to the ring and the clock, unless `applied` is false.

    The step's sampled rows must already have `last` = `clock` + 1.
    """
    ring = lag.ring.clone()
    ring[:, 1].mul_(step.momentum).add_(ring[:, 0], alpha=step.weight_decay)
    ring[:, 0].add_(ring[:, 1], alpha=-step.lr)
    # The oldest matrix makes way for the newest step's.
    identity = torch.eye(2, dtype=ring.dtype, device=ring.device)
    ring.index_copy_(0, ((lag.clock + 1) % len(ring)).view(1), identity[None])
    lag.ring.copy_(ring if applied is None else torch.where(applied, ring, lag.ring))
    lag.clock.add_(1 if applied is None else applied)


def sweep(kernels: Kernels, weight: Tensor, lag: Lag, keys: RoundingKeys, applied: Tensor | None) -> None:
    """Bring the next few rows up to date, so that each is reached before its matrix leaves the ring."""
    if count := -(-len(weight) // (len(lag.ring) - 1)):
        ids = (lag.clock * count + torch.arange(count, device=weight.device)) % len(weight)
        tile = Tile(0, count, ids, None if applied is None else applied.repeat(count))
        _catch_up_tile(kernels, weight, lag, tile, keys)


def catch_up_all(weight: Tensor, lag: Lag, keys: RoundingKeys) -> None:
    """Bring every row of the weights and the momentum up to date in place."""
    kernels = TorchKernels(weight.device)
    for tile in _all_tiles(weight):
        _catch_up_tile(kernels, weight, lag, tile, keys)


def current_weight(weight: Tensor, lag: Lag, keys: RoundingKeys) -> Tensor:
    """Return a copy of the weights as `catch_up_all` would leave them."""
    current, kernels = torch.empty_like(weight), TorchKernels(weight.device)
    for tile in _all_tiles(weight):
        kernels.store_rows(current, tile, _current_rows(weight, lag, tile)[0], keys.weight)
    return current


def _catch_up_tile(kernels: Kernels, weight: Tensor, lag: Lag, tile: Tile, keys: RoundingKeys) -> None:
    """Apply the deferred updates of a tile's rows in place, and note them as up to date."""
    rows, velocity = _current_rows(weight, lag, tile)
    kernels.store_rows(weight, tile, rows, keys.weight)
    kernels.store_rows(lag.momentum, tile, velocity, keys.momentum)
    write(lag.last, tile, lag.clock.to(lag.last.dtype).expand(tile.size))


def _current_rows(weight: Tensor, lag: Lag, tile: Tile) -> tuple[Tensor, Tensor]:
    """Return a tile's weights and momentum after their deferred updates, in the working type."""
    matrix, rows, velocity = catch_up_matrices(lag, tile), weight[tile.rows], lag.momentum[tile.rows]
    new_rows, new_velocity = ((rows * matrix[:, i, 0]).addcmul_(velocity, matrix[:, i, 1]) for i in range(2))
    return new_rows, new_velocity


def _all_tiles(weight: Tensor) -> list[Tile]:
    """Cut a whole shard into tiles of consecutive rows."""
    return [
        Tile(start, min(ROWS_AT_ONCE, len(weight) - start)) for start in range(0, len(weight), ROWS_AT_ONCE)
    ]
