"""Stochastic rounding of float32 rows to bfloat16, in torch operations. The other kernel sets match its bits.

Most updates are below bfloat16's resolution, so rounding to nearest would lose them. Adding 16 random bits
below the kept ones, and then cutting, keeps their mean. In unsigned 32-bit arithmetic, the random bits are

    mix(mix(key + row) + column) >> 16

where `key + row` depends only on the seed, the step, the table and the class. So they are the same at any
world size, and a checkpoint needs no generator.
"""

import hashlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .workspace import Scratch

# `mix` is the finaliser of MurmurHash3, without the last step, which changes only the lower 16 bits.
MIX_SHIFTS, MIX_FACTORS = (16, 13), (0x85EBCA6B, 0xC2B2AE35)


class RoundingKeys(NamedTuple):
    """One step's key for each table of a shard, as signed 32-bit numbers. Wider tables ignore them."""

    weight: int
    momentum: int  # also AdamW's first moment
    square: int


def rounding_keys(seed: int, steps: int, first_class: int) -> RoundingKeys:
    """Return the keys for storing a shard's rows as they are after `steps` optimiser steps."""
    digest = hashlib.blake2b(repr(("rounding", seed, steps)).encode(), digest_size=12).digest()
    return RoundingKeys(*(_signed(int.from_bytes(digest[at : at + 4]) + first_class) for at in (0, 4, 8)))


def working_dtype(table: Tensor) -> torch.dtype:
    """Return the type in which a table's rows are computed: its own, and at least float32."""
    return torch.float64 if table.dtype == torch.float64 else torch.float32


def round_stochastically(values: Tensor, rows: Tensor, key: int, scratch: Scratch) -> Tensor:
    """Round float32 `values`, the `rows` of a shard, into a bfloat16 buffer. It overwrites `values`."""
    row_keys = _mix(rows.int().add_(key), scratch)
    columns = torch.arange(values.shape[1], dtype=torch.int32, device=values.device)
    noise = torch.add(row_keys[:, None], columns, out=scratch("noise", values.shape, torch.int32))
    _shift_right(_mix(noise, scratch), 16, out=noise)
    # Adding to a NaN with all bits set, as a GPU makes it, would carry over into a zero.
    bits = values.nan_to_num_(math.nan, math.inf, -math.inf).view(torch.int32)
    rounded = scratch("stored", values.shape, torch.bfloat16)
    rounded.view(torch.int16).copy_(noise.add_(bits).bitwise_right_shift_(16))
    return rounded


def _mix(bits: Tensor, scratch: Scratch) -> Tensor:
    """Hash each int32 in place."""
    shifted = scratch("shifted", bits.shape, torch.int32)
    for shift, factor in zip(MIX_SHIFTS, MIX_FACTORS, strict=True):
        bits.bitwise_xor_(_shift_right(bits, shift, out=shifted)).mul_(_signed(factor))
    return bits


def _shift_right(bits: Tensor, places: int, out: Tensor) -> Tensor:
    """Shift int32 as if it were unsigned, since torch cannot compute in uint32."""
    return torch.bitwise_right_shift(bits, places, out=out).bitwise_and_((1 << 32 - places) - 1)


def _signed(number: int) -> int:
    """Return the int32 that has the lowest 32 bits of `number`."""
    return (number + (1 << 31)) % (1 << 32) - (1 << 31)
