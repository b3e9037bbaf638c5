"""The tile kernels in Triton, for CUDA. kernels.py says what each one does.

One program handles one row, so there are no atomics and results do not vary from run to run. Row numbers
are widened to 64 bits before they meet a stride: a shard can hold more than 2^31 numbers.

A row of logits is padded to its stride, a multiple of 16. Loads and stores are masked by that and not by the
tile's size, so they stay 16 bytes wide whatever the number of classes.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import kernels, rounding
from .kernels import AdamStep, Lag, Running, SgdStep, TargetClasses, Tile, Upstream, ring_arguments
from .torch_kernels import adam_corrections, write

MASKED = tl.constexpr(kernels.MASKED)
MIN_NORM = tl.constexpr(kernels.MIN_NORM)
MIN_FACTOR = tl.constexpr(kernels.MIN_FACTOR)
LOWEST_SHIFT = tl.constexpr(kernels.LOWEST_SHIFT)
MAX_TARGET_GRAD = tl.constexpr(kernels.MAX_TARGET_GRAD)
MIX_SHIFT_0, MIX_SHIFT_1 = map(tl.constexpr, rounding.MIX_SHIFTS)
MIX_FACTOR_0, MIX_FACTOR_1 = map(tl.constexpr, rounding.MIX_FACTORS)
LOGITS_AT_ONCE = 2048
WARPS_FOR_LOGITS = 8


class TritonKernels:
    """The kernels as Triton launches, one for each pass."""

    def gather(self, weight: Tensor, lag: Lag | None, tile: Tile, out: Tensor) -> None:
        _launch_per_row(gather, weight, tile, lag.momentum if lag else None, *ring_arguments(lag), out)

    def exponentiate(
        self, logits: Tensor, tile: Tile, targets: TargetClasses, running: Running
    ) -> tuple[Tensor, Tensor]:
        target_slots, target_logit, boost, ceiling = targets
        rescale, shift = torch.empty_like(target_logit), torch.empty_like(target_logit)
        gain, offset = boost or (0, 0)
        with _on_device(logits):
            exponentiate[len(logits),](
                logits, logits.stride(0), tile.start, tile.size, tile.active, target_slots, target_logit,
                float(gain), float(offset), float(ceiling or 0), *running, rescale, shift,
                BOOST=boost is not None, FILTER=ceiling is not None,
                BLOCK=LOGITS_AT_ONCE, num_warps=WARPS_FOR_LOGITS,
            )  # fmt: skip
        return rescale, shift

    def apply_upstream(self, grads: Tensor, shift: Tensor, tile: Tile, up: Upstream, out: Tensor) -> None:
        dim = up.x.shape[1]
        with _on_device(grads):
            apply_upstream[len(grads),](
                grads, grads.stride(0), tile.start, tile.size, shift, *up, out, dim, **_row_layout(dim)
            )

    def sgd(self, step: SgdStep, tile: Tile, unit_grad: Tensor) -> None:
        state = step.momentum_buffer, *ring_arguments(step.lag)
        _launch_per_row(sgd, step.weight, tile, tile.active, *state, unit_grad, *step.scalars)

    def adamw(self, step: AdamStep, tile: Tile, unit_grad: Tensor) -> None:
        state = step.mean, step.square, *adam_corrections(step, tile, torch.float32)
        # Scalars arrive as float32, so the differences from 1 are taken here.
        scalars = map(float, (1 - step.beta1, 1 - step.beta2, step.eps, step.lr * step.weight_decay))
        _launch_per_row(adamw, step.weight, tile, tile.active, *state, unit_grad, *scalars, *step.keys)

    def store_rows(self, table: Tensor, tile: Tile, values: Tensor, key: int) -> None:
        if table.dtype == torch.bfloat16:
            _launch_per_row(store_rows, table, tile, tile.active, values, key)
        else:
            write(table, tile, values)


def _launch_per_row(kernel: Any, weight: Tensor, tile: Tile, *arguments: object) -> None:
    """Launch `kernel` with one program for each row of the tile."""
    dim = weight.shape[1]
    with _on_device(weight):
        kernel[tile.size,](weight, dim, tile.start, tile.ids, *arguments, **_row_layout(dim))


def _row_layout(dim: int) -> dict[str, int]:
    """Return the block size and the number of warps for a row of `dim` values."""
    block = 1 << (dim - 1).bit_length()
    return {"BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


def _on_device(tensor: Tensor) -> AbstractContextManager[object]:
    """Make the tensor's GPU the current one, since Triton launches there wherever its arguments are."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


# These differ from launch to launch, and compiling for their divisibility would gain nothing.
_tile_kernel = triton.jit(
    do_not_specialize=["start", "size", "key", "weight_key", "momentum_key", "square_key"],
    do_not_specialize_on_alignment=["ids", "target_slots"],
)


@triton.jit
def _slot_and_row(start, ids):
    """Return this program's slot in the tile and its row of the shard, in 64 bits."""
    slot = tl.program_id(0).to(tl.int64)
    row = start + slot
    if ids is not None:
        row = tl.load(ids + slot)
    return slot, row


@triton.jit
def _active_mask(active, slot, inside):
    """Return the mask `inside`, or all false if the slot is not active."""
    if active is not None:
        inside = inside & (tl.load(active + slot) != 0)
    return inside


@triton.jit
def _load(places, mask):
    return tl.load(places, mask, other=0.0).to(tl.float32)


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> MIX_SHIFT_0)) * MIX_FACTOR_0
    return (bits ^ (bits >> MIX_SHIFT_1)) * MIX_FACTOR_1


@triton.jit
def _store(places, values, mask, key, row, columns):
    """Store one row of a table. In bfloat16 it is rounded stochastically, as rounding.py defines it."""
    if places.dtype.element_ty == tl.bfloat16:
        noise = _mix(_mix((key + row).to(tl.uint32)) + columns.to(tl.uint32)) >> 16
        upper = tl.where(values == values, (values.to(tl.uint32, bitcast=True) + noise) >> 16, 0x7FC0)
        tl.store(places, upper.to(tl.uint16).to(tl.bfloat16, bitcast=True), mask)
    else:
        tl.store(places, values, mask)


@triton.jit
def _current_row(w, v, row, last, ring, ring_size):
    """Return a row's weights and momentum after their deferred updates."""
    catch_up = ring + tl.load(last + row) % ring_size * 4
    ww, wv = tl.load(catch_up).to(tl.float32), tl.load(catch_up + 1).to(tl.float32)
    vw, vv = tl.load(catch_up + 2).to(tl.float32), tl.load(catch_up + 3).to(tl.float32)
    return ww * w + wv * v, vw * w + vv * v


@triton.jit
def _inverse_norm(w):
    return 1.0 / tl.maximum(tl.sqrt(tl.sum(w * w, 0)), MIN_NORM)


@triton.jit
def _row_gradient(w, unit_grad):
    """Return the gradient of a row, given that of the normalised row."""
    inv_norm = _inverse_norm(w)
    unit = w * inv_norm
    return (unit_grad - tl.sum(unit_grad * unit, 0) * unit) * inv_norm


@triton.jit
def _load_negatives(row, columns, stride, size, active, target):
    """Load a block of one sample's logits, with MASKED for its target, padding and inactive classes."""
    z = _load(row + columns, columns < stride)
    counts = (columns < size) & (columns != target)
    if active is not None:
        counts = counts & (tl.load(active + columns, columns < size, other=0) != 0)
    return tl.where(counts, z, MASKED)


@_tile_kernel
def gather(weight, dim, start, ids, momentum, last, ring, ring_size, out, BLOCK: tl.constexpr):
    slot, row = _slot_and_row(start, ids)
    columns = tl.arange(0, BLOCK)
    inside = columns < dim
    w = _load(weight + row * dim + columns, inside)
    if ring is not None:
        v = _load(momentum + row * dim + columns, inside)
        w, v = _current_row(w, v, row, last, ring, ring_size)
    tl.store(out + slot * dim + columns, (w * _inverse_norm(w)).to(out.dtype.element_ty), inside)


@_tile_kernel
def exponentiate(
    logits, stride, start, size, active, target_slots, target_logits, gain, offset, ceiling,
    hardest, maxima, totals, boosted, rescales, shifts,
    BOOST: tl.constexpr, FILTER: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sample = tl.program_id(0).to(tl.int64)
    row = logits + sample * stride
    target = tl.load(target_slots + sample) - start
    target_logit = tl.load(target_logits + sample)
    old_hardest, old_maximum = tl.load(hardest + sample), tl.load(maxima + sample)
    old_total, old_boosted = tl.load(totals + sample), tl.load(boosted + sample)

    tops = tl.full([BLOCK], MASKED, tl.float32)
    kept_tops = tl.full([BLOCK], MASKED, tl.float32)
    for first in range(0, size, BLOCK):
        z = _load_negatives(row, first + tl.arange(0, BLOCK), stride, size, active, target)
        tops = tl.maximum(tops, z)
        if FILTER:
            kept_tops = tl.maximum(kept_tops, tl.where(z > ceiling, MASKED, z))
    largest = tl.max(tops, 0)
    top = largest
    if FILTER:
        top = tl.max(kept_tops, 0)
    if BOOST:
        top = tl.where(top > target_logit, top + gain * top + offset, top)
    if FILTER:
        top = tl.where(largest > ceiling, tl.maximum(top, 0.0), top)
    maximum = tl.maximum(top, old_maximum)
    shift = maximum
    if logits.dtype.element_ty == tl.float16:
        shift = tl.maximum(top, target_logit + LOWEST_SHIFT)

    sums = tl.zeros([BLOCK], tl.float32)
    counts = tl.zeros([BLOCK], tl.int32)
    for first in range(0, size, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        z = _load_negatives(row, columns, stride, size, active, target)
        if FILTER:
            filtered = z > ceiling
            z = tl.where(filtered, 0.0, z)
        if BOOST:
            mask = z > target_logit
            if FILTER:
                mask = mask & ~filtered
            counts += mask.to(tl.int32)
            term = tl.exp(tl.where(mask, z + gain * z + offset, z) - shift)
            logit_grad = tl.where(mask, term + gain * term, term)
        else:
            term = tl.exp(z - shift)
            logit_grad = term
        if FILTER:
            logit_grad = tl.where(filtered, 0.0, logit_grad)
        sums += term
        tl.store(row + columns, logit_grad.to(logits.dtype.element_ty), columns < stride)

    rescale = tl.exp(old_maximum - maximum)
    tl.store(hardest + sample, tl.maximum(old_hardest, largest))
    tl.store(maxima + sample, maximum)
    tl.store(totals + sample, old_total * rescale + tl.sum(sums, 0) * tl.exp(shift - maximum))
    tl.store(boosted + sample, old_boosted + tl.sum(counts, 0))
    tl.store(rescales + sample, rescale)
    tl.store(shifts + sample, shift)


@_tile_kernel
def apply_upstream(
    logit_grads, stride, start, size, shifts, target_slots, maxima, total_grads, target_grads, x, out, dim,
    BLOCK: tl.constexpr,
):  # fmt: skip
    sample = tl.program_id(0).to(tl.int64)
    target, target_grad = tl.load(target_slots + sample) - start, tl.load(target_grads + sample)
    here = (target >= 0) & (target < size)
    shift, maximum, total_grad = (
        tl.load(shifts + sample),
        tl.load(maxima + sample),
        tl.load(total_grads + sample),
    )
    if logit_grads.dtype.element_ty == tl.float16:
        wanted = maximum + tl.log(tl.abs(target_grad / total_grad / MAX_TARGET_GRAD))
        if here & (wanted > shift):
            for first in range(0, size, BLOCK):
                at = first + tl.arange(0, BLOCK)
                shrunk = tl.load(logit_grads + sample * stride + at, at < stride) * tl.exp(shift - wanted)
                tl.store(logit_grads + sample * stride + at, shrunk.to(tl.float16), at < stride)
            shift = wanted
        tl.debug_barrier()  # all threads have read the shift and stored their gradients before one overwrites
        tl.store(shifts + sample, shift)
    factor = tl.exp(shift - maximum) * total_grad
    min_factor = tl.abs(target_grad) * MIN_FACTOR
    factor = tl.where(here & (tl.abs(factor) < min_factor), min_factor, factor)
    logit_grad = target_grad / tl.where(factor == 0, 1.0, factor)
    tl.store(logit_grads + sample * stride + target, logit_grad.to(logit_grads.dtype.element_ty), here)

    columns = tl.arange(0, BLOCK)
    weighted = tl.load(x + sample * dim + columns, columns < dim) * factor
    tl.store(out + sample * dim + columns, weighted.to(out.dtype.element_ty), columns < dim)


@_tile_kernel
def sgd(
    weight, dim, start, ids, active, momentum, last, ring, ring_size, unit_grad,
    lr, mu, weight_decay, weight_key, momentum_key, BLOCK: tl.constexpr,
):  # fmt: skip
    slot, row = _slot_and_row(start, ids)
    columns = tl.arange(0, BLOCK)
    live = _active_mask(active, slot, columns < dim)
    at = row * dim + columns
    w, v = _load(weight + at, live), _load(momentum + at, live)
    if ring is not None:
        w, v = _current_row(w, v, row, last, ring, ring_size)
    grad = _row_gradient(w, _load(unit_grad + slot * dim + columns, live))
    v = mu * v + weight_decay * w + grad
    _store(momentum + at, v, live, momentum_key, row, columns)
    _store(weight + at, w - lr * v, live, weight_key, row, columns)


@_tile_kernel
def adamw(
    weight, dim, start, ids, active, mean, square, lrs, unbiases, unit_grad,
    mean_weight, square_weight, eps, shrink, weight_key, momentum_key, square_key, BLOCK: tl.constexpr,
):  # fmt: skip
    slot, row = _slot_and_row(start, ids)
    columns = tl.arange(0, BLOCK)
    live = _active_mask(active, slot, columns < dim)
    at = row * dim + columns
    w = _load(weight + at, live)
    first, second = _load(mean + at, live), _load(square + at, live)
    grad = _row_gradient(w, _load(unit_grad + slot * dim + columns, live))
    first += mean_weight * (grad - first)
    second += square_weight * (grad * grad - second)
    step = tl.load(lrs + slot) * first / (tl.sqrt(second) * tl.load(unbiases + slot) + eps)
    _store(mean + at, first, live, momentum_key, row, columns)
    _store(square + at, second, live, square_key, row, columns)
    _store(weight + at, w - shrink * w - step, live, weight_key, row, columns)


@_tile_kernel
def store_rows(table, dim, start, ids, active, values, key, BLOCK: tl.constexpr):
    slot, row = _slot_and_row(start, ids)
    columns = tl.arange(0, BLOCK)
    live = _active_mask(active, slot, columns < dim)
    _store(table + row * dim + columns, _load(values + slot * dim + columns, live), live, key, row, columns)
