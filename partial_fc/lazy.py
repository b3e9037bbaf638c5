"""Lazy SGD: the exact update of the rows that were not sampled, deferred until they are next needed.

A row with no gradient still moves, through momentum and weight decay, but linearly: idle steps multiply
its (weight, momentum) by one 2x2 matrix. A ring buffer holds that matrix for each of the latest steps. Prefix
products would need inverses, which do not exist in floating point after a few hundred steps.
"""

import torch
from torch import Tensor

from .kernels import Lag, SgdRule, Tile
from .torch_kernels import catch_up_matrices, write

RING_SIZE = 1024
ROWS_AT_ONCE = 8192


def identity_ring(device: torch.device) -> Tensor:
    return torch.eye(2, dtype=torch.float64, device=device).repeat(RING_SIZE, 1, 1)


def advance(weight: Tensor, lag: Lag, clock: Tensor, rule: SgdRule, applied: Tensor | None) -> None:
    """End a step whose sampled rows already have `last` = `clock` + 1. If `applied` is false, do nothing."""
    ring = lag.ring.clone()
    ring[:, 1].mul_(rule.momentum).add_(ring[:, 0], alpha=rule.weight_decay)
    ring[:, 0].add_(ring[:, 1], alpha=-rule.lr)
    # The oldest matrix makes way for the newest step's.
    ring.index_copy_(
        0, ((clock + 1) % len(ring)).view(1), torch.eye(2, dtype=ring.dtype, device=ring.device)[None]
    )
    lag.ring.copy_(ring if applied is None else torch.where(applied, ring, lag.ring))
    clock.add_(1 if applied is None else applied)

    # A sweep reaches every row in len(ring) - 1 steps, before its matrix is the oldest.
    if count := -(-len(weight) // (len(ring) - 1)):
        ids = (clock * count + torch.arange(count, device=weight.device)) % len(weight)
        _catch_up(weight, lag, clock, Tile(0, count, ids, None if applied is None else applied.expand(count)))


def catch_up_all(weight: Tensor, lag: Lag, clock: Tensor) -> None:
    for tile in _blocks(weight):
        _catch_up(weight, lag, clock, tile)


def current_weight(weight: Tensor, lag: Lag) -> Tensor:
    current = torch.empty_like(weight)
    for tile in _blocks(weight):
        write(current, tile, _caught_up(weight, lag, tile)[0])
    return current


def _catch_up(weight: Tensor, lag: Lag, clock: Tensor, tile: Tile) -> None:
    rows, velocity = _caught_up(weight, lag, tile)
    write(weight, tile, rows)
    write(lag.momentum, tile, velocity)
    write(lag.last, tile, clock.to(lag.last.dtype).expand(tile.size))


def _caught_up(weight: Tensor, lag: Lag, tile: Tile) -> tuple[Tensor, Tensor]:
    matrix, rows, velocity = catch_up_matrices(lag, tile), weight[tile.rows], lag.momentum[tile.rows]
    new_rows, new_velocity = ((rows * matrix[:, i, 0]).addcmul_(velocity, matrix[:, i, 1]) for i in range(2))
    return new_rows, new_velocity


def _blocks(weight: Tensor) -> list[Tile]:
    return [
        Tile(start, min(ROWS_AT_ONCE, len(weight) - start)) for start in range(0, len(weight), ROWS_AT_ONCE)
    ]
