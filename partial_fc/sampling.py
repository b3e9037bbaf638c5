"""Partial FC's class sampling. No shape depends on the data, and no cost depends on the shard's size."""

import hashlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

# Up to here a full shuffle is cheaper than the network in `draw`, whose halves would also be too short.
SHUFFLE_UP_TO = 1 << 15
FEISTEL_ROUNDS = 6


class Sample(NamedTuple):
    """The classes that a step uses on one rank: a buffer of slots, each with a different row of the shard."""

    size: int
    ids: Tensor | None  # the row in each slot; None when slot and row are the same
    active: Tensor | None  # which slots count; None when all do
    shared: int  # this many leading slots are the same whatever the labels
    target_slots: Tensor  # each label's slot, out of range when another rank owns it


def seeded(device: torch.device, *key: object, offset: int = 0) -> torch.Generator | None:
    """Return a random generator seeded by `key`, or None on the meta device.

    A CPU's generator uses only 32 bits of a seed, so streams that must differ are numbered by `offset`.
    """
    if device.type == "meta":
        return None
    seed = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())
    return torch.Generator(device).manual_seed(seed + offset)


def choose(labels: Tensor, population: int, count: int, generator: torch.Generator | None) -> Sample:
    """Sample every label that is a row of the shard, then uniformly drawn rows until there are `count`."""
    if count >= population:
        return Sample(population, None, None, population, labels)
    max_positives = min(len(labels), population)
    size = max(count, max_positives)
    shared = size - max_positives
    drawn = draw(size, population, generator, labels.device)

    # In order of precedence: the draws that no batch can crowd out, the labels, the other draws.
    # The first kind stays unsorted, so that micro-batches of any size have the same rows in those slots.
    queue = torch.cat([drawn[:shared], labels, drawn[shared:]])
    in_shard = (queue >= 0) & (queue < population)
    first = first_occurrence(queue)
    admitted = in_shard & (first == torch.arange(len(queue), device=queue.device))
    slots = torch.where(in_shard, (admitted.cumsum(0) - 1)[first], -1)
    target_slots = slots[shared : shared + len(labels)]

    active = None
    if count < size:
        active = torch.arange(size, device=queue.device) <= target_slots.max().clamp_min(count - 1)
    return Sample(size, _select_first(queue, admitted, size), active, shared, target_slots)


def draw(count: int, population: int, generator: torch.Generator | None, device: torch.device) -> Tensor:
    """Return the first `count` numbers of a random permutation of range(population)."""
    if population <= SHUFFLE_UP_TO:
        return torch.randperm(population, generator=generator, device=device)[:count]
    # A Feistel network with random tables permutes the cells of a square, one cell at a time.
    side = math.isqrt(population - 1) + 1
    cells = torch.arange(count + side * side - population, device=device)
    left, right = (cells // side).int(), (cells % side).int()
    tables = torch.randint(
        side, (FEISTEL_ROUNDS, side), generator=generator, device=device, dtype=torch.int32
    )
    for table in tables:
        left, right = right, (left + table.index_select(0, right)) % side
    cells = left.long() * side + right
    return _select_first(cells, cells < population, count)


def first_occurrence(values: Tensor) -> Tensor:
    """Return, for each value, the position of its first occurrence."""
    ordered, positions = values.sort(stable=True)
    return torch.empty_like(positions).scatter_(0, positions, positions[torch.searchsorted(ordered, ordered)])


def _select_first(values: Tensor, keep: Tensor, count: int) -> Tensor:
    """Return values[keep][:count], without asking the device how many are kept."""
    places = torch.where(keep, keep.cumsum(0) - 1, count).clamp_max(count)
    return values.new_empty(count + 1).scatter_(0, places, values)[:count]
