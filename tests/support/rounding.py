"""Stochastic rounding in Python's own integers, and checks of a kernel set against it."""

import math
import struct

import torch

from partial_fc.kernels import SgdStep, Tile
from partial_fc.rounding import RoundingKeys


def mix(bits):
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        bits %= 2**32
        bits = (bits ^ bits >> shift) * factor % 2**32
    return bits


def rounded(value, key, row, column):
    if math.isnan(value):
        return value
    bits = int.from_bytes(struct.pack(">f", value)) + (mix(mix(key + row) + column) >> 16)
    return struct.unpack(">f", (bits & 0xFFFF0000).to_bytes(4))[0]


def assert_rounded(stored, values, key, row):
    expected = [rounded(value, key, row, column) for column, value in enumerate(values.tolist())]
    torch.testing.assert_close(stored.cpu().float(), torch.tensor(expected), rtol=0, atol=0, equal_nan=True)


def stores_the_specified_bits(kernels, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    ids, active = torch.tensor([9, 2, 2, 0], device=device), torch.tensor([1, 0, 1, 1], device=device).bool()
    for dim, key in (7, 0), (45, 2**31 - 2), (128, -(2**31)), (64, -5):
        values = torch.randn(4, dim, generator=generator) * 1e3 ** torch.randn(4, dim, generator=generator)
        values[0, :5] = torch.tensor([0.0, math.inf, -math.inf, 1.5, 1e-40])
        values.view(torch.int32)[0, 5:7] = torch.tensor([2**31 - 1, -1])  # NaNs that adding would wrap
        for tile, rows in (
            (Tile(3, 4), {3: 0, 4: 1, 5: 2, 6: 3}),
            (Tile(0, 4, ids, active), {9: 0, 2: 2, 0: 3}),
        ):
            table = torch.ones(10, dim, dtype=torch.bfloat16, device=device)
            kernels.store_rows(table, tile, values.to(device, copy=True), key)
            for row in range(10):
                assert_rounded(table[row], values[rows[row]] if row in rows else torch.ones(dim), key, row)


def reaches_rows_past_32_bits(kernels, device="cpu"):
    """The last row starts past element 2^32. Pages that are never touched take no memory."""
    dim, keys = 512, RoundingKeys(1, 2, 3)
    last = 2**32 // dim + 2
    weight, momentum = (torch.empty(last + 1, dim, dtype=torch.bfloat16, device=device) for _ in range(2))
    out = torch.empty(1, dim, device=device)
    for tile in Tile(last, 1), Tile(0, 1, torch.tensor([last], device=device)):
        weight[-1], momentum[-1] = 2.0, 1.0
        kernels.gather(weight, None, tile, out)
        torch.testing.assert_close(out, torch.full_like(out, dim**-0.5))
        kernels.sgd(SgdStep(weight, momentum, None, keys, 2**-8, 0.5, 0.0), tile, torch.zeros_like(out))
        assert_rounded(weight[-1], torch.full([dim], 2 - 2**-9), keys.weight, last)
        assert (momentum[-1] == 0.5).all()
        kernels.store_rows(momentum, tile, torch.full_like(out, 0.3), keys.momentum)
        assert_rounded(momentum[-1], torch.full([dim], 0.3), keys.momentum, last)
