"""The tile kernels in torch operations, for any device. kernels.py says what each one does."""

import math

import torch
from torch import Tensor

from .kernels import (
    LOWEST_SHIFT,
    MASKED,
    MAX_TARGET_GRAD,
    MIN_FACTOR,
    MIN_NORM,
    AdamStep,
    Lag,
    Running,
    SgdStep,
    TargetClasses,
    Tile,
    Upstream,
)
from .rounding import round_stochastically, working_dtype
from .workspace import Scratch

# Subnormal numbers slow a CPU's exp and matrix products a hundredfold, so exponents stop here. Each term
# is then off by less than 1e-10 of the type's precision, against a sum of at least 1.
MIN_EXPONENT = {torch.float32: -40.0, torch.float64: -80.0}
LOG2_E = math.log2(math.e)


class TorchKernels:
    """The kernels in torch operations. They share four buffers, A to D, which so stay in a CPU's cache."""

    def __init__(self, device: torch.device) -> None:
        self._scratch = Scratch(device)

    def gather(self, weight: Tensor, lag: Lag | None, tile: Tile, out: Tensor) -> None:
        rows = self._read_rows(weight, tile, "A")
        if lag:
            catch_up = catch_up_matrices(lag, tile)
            rows.mul_(catch_up[:, 0, 0]).addcmul_(self._read_rows(lag.momentum, tile, "B"), catch_up[:, 0, 1])
        unit = self._buffer_as(out, rows.dtype, "A")
        out.copy_(torch.mul(rows, _inverse_norms(rows), out=unit))

    def exponentiate(
        self, logits: Tensor, tile: Tile, targets: TargetClasses, running: Running
    ) -> tuple[Tensor, Tensor]:
        target_slots, target_logit, boost, ceiling = targets
        z = self._buffer_as(logits, target_logit.dtype, "A").copy_(logits)
        if tile.active is not None:
            z.add_(torch.where(tile.active, 0.0, MASKED))
        _set_in_each_row(z, target_slots - tile.start, MASKED)

        # The boost keeps the order of a sample's logits, so the largest stays the largest.
        largest = z.amax(1)
        torch.maximum(running.hardest, largest, out=running.hardest)
        filtered = None if ceiling is None else _filter_logits(z, largest, ceiling)
        if boost:
            largest = torch.where(largest > target_logit, largest * (1 + boost.gain) + boost.offset, largest)
            mask = torch.gt(z, target_logit[:, None], out=self._buffer_like(z, "B"))
            running.boosted.add_(mask.sum(1).long())
            _apply_gain(z, mask, boost.gain).add_(mask, alpha=boost.offset)
        if filtered is not None:
            zeros = filtered.log()  # the one logit that weighs as much as all that were filtered
            largest = torch.maximum(largest, zeros.clamp_max(0))
        maximum = torch.maximum(running.maximum, largest)
        rescale = (running.maximum - maximum).exp_()
        running.maximum.copy_(maximum)
        shift = (
            torch.maximum(largest, target_logit + LOWEST_SHIFT) if logits.dtype == torch.float16 else maximum
        )

        # Powers of two, because torch's exp is four times slower than its exp2 on AMD's CPUs.
        torch.add(shift[:, None] * -LOG2_E, z, alpha=LOG2_E, out=z)
        z.clamp_min_(MIN_EXPONENT[z.dtype] * LOG2_E).exp2_()
        running.total.mul_(rescale).add_(
            z.sum(1) if shift is maximum else z.sum(1) * (shift - maximum).exp_()
        )
        if filtered is not None:
            running.total.add_((zeros - maximum).exp_())
        logits.copy_(_apply_gain(z, mask, boost.gain) if boost else z)
        return rescale, shift

    def apply_upstream(self, grads: Tensor, shift: Tensor, tile: Tile, up: Upstream, out: Tensor) -> None:
        columns = up.target_slots - tile.start
        here = (columns >= 0) & (columns < tile.size)
        if grads.dtype == torch.float16:
            wanted = up.maximum + (up.target_grad / up.total_grad / MAX_TARGET_GRAD).abs_().log_()
            raised = torch.where(here & (wanted > shift), wanted, shift)
            shrink = (shift - raised).exp_()[:, None]
            grads.copy_(self._buffer_as(grads, up.x.dtype, "A").copy_(grads).mul_(shrink))
            shift.copy_(raised)
        factor = (shift - up.maximum).exp_().mul_(up.total_grad)
        min_factor = up.target_grad.abs() * MIN_FACTOR
        factor = torch.where(here & (factor.abs() < min_factor), min_factor, factor)
        _set_in_each_row(grads, columns, torch.where(factor == 0, 0, up.target_grad / factor).to(grads.dtype))
        out.copy_(torch.mul(up.x, factor[:, None], out=self._buffer_as(out, up.x.dtype, "A")))

    def sgd(self, step: SgdStep, tile: Tile, unit_grad: Tensor) -> None:
        rows = self._read_rows(step.weight, tile, "A")
        velocity = self._read_rows(step.momentum_buffer, tile, "B")
        if step.lag:
            catch_up = catch_up_matrices(step.lag, tile)
            stale, rows = rows, torch.mul(rows, catch_up[:, 0, 0], out=self._buffer_like(rows, "C"))
            rows.addcmul_(velocity, catch_up[:, 0, 1])
            velocity.mul_(catch_up[:, 1, 1] * step.momentum).addcmul_(
                stale, catch_up[:, 1, 0], value=step.momentum
            )
        else:
            velocity.mul_(step.momentum)
        grad, inv_norm, radial = self._normalize_backward(rows, unit_grad, spare="A" if step.lag else "C")
        velocity.addcmul_(grad, inv_norm).addcmul_(rows, radial + step.weight_decay)
        rows.add_(velocity, alpha=-step.lr)
        self.store_rows(step.weight, tile, rows, step.keys.weight)
        self.store_rows(step.momentum_buffer, tile, velocity, step.keys.momentum)

    def adamw(self, step: AdamStep, tile: Tile, unit_grad: Tensor) -> None:
        rows, grad = self.row_gradient(step.weight, tile, unit_grad)
        first = self._read_rows(step.mean, tile, "B").lerp_(grad, 1 - step.beta1)
        second = self._read_rows(step.square, tile, "C").mul_(step.beta2)
        second.addcmul_(grad, grad, value=1 - step.beta2)
        lr, unbias = adam_corrections(step, tile, rows.dtype)
        denominator = torch.sqrt(second, out=grad).mul_(unbias[:, None]).add_(step.eps)
        rows.mul_(1 - step.lr * step.weight_decay).addcmul_(
            torch.div(first, denominator, out=denominator), -lr[:, None]
        )
        self.store_rows(step.weight, tile, rows, step.keys.weight)
        self.store_rows(step.mean, tile, first, step.keys.momentum)
        self.store_rows(step.square, tile, second, step.keys.square)

    def store_rows(self, table: Tensor, tile: Tile, values: Tensor, key: int) -> None:
        if table.dtype == torch.bfloat16:
            values = round_stochastically(values, tile.row_ids(table.device), key, self._scratch)
        write(table, tile, values)

    def row_gradient(self, weight: Tensor, tile: Tile, unit_grad: Tensor) -> tuple[Tensor, Tensor]:
        """Return a tile's rows and their gradient, from the normalised rows', which it may overwrite."""
        rows = self._read_rows(weight, tile, "A")
        grad, inv_norm, radial = self._normalize_backward(rows, unit_grad, spare="C")
        return rows, grad.mul_(inv_norm).addcmul_(rows, radial)

    def _normalize_backward(
        self, rows: Tensor, unit_grad: Tensor, spare: str
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Differentiate the normalisation: return (g, a, b) such that the rows' gradient is a g + b rows."""
        grad = self._buffer_as(unit_grad, rows.dtype, "D").copy_(unit_grad)
        inv_norm = _inverse_norms(rows)
        overlap = torch.mul(grad, rows, out=self._buffer_like(rows, spare)).sum(1, keepdim=True)
        return grad, inv_norm, -overlap * inv_norm * inv_norm * inv_norm

    def _read_rows(self, table: Tensor, tile: Tile, name: str) -> Tensor:
        """Return the tile's rows in the working type: a view where that is possible, and else a copy."""
        narrow = table.dtype == torch.bfloat16
        if tile.ids is None:
            rows = table[tile.rows]
        else:
            rows = self._scratch("stored" if narrow else name, (tile.size, table.shape[1]), table.dtype)
            torch.index_select(table, 0, tile.ids, out=rows)
        return self._scratch(name, rows.shape, torch.float32).copy_(rows) if narrow else rows

    def _buffer_like(self, tensor: Tensor, name: str) -> Tensor:
        """Return the scratch buffer `name` with the shape and type of `tensor`."""
        return self._scratch(name, tensor.shape, tensor.dtype)

    def _buffer_as(self, tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
        """Return a place to work on `tensor` in `dtype`: itself if it has that type, else scratch."""
        return tensor if tensor.dtype == dtype else self._scratch(name, tensor.shape, dtype)


def catch_up_matrices(lag: Lag, tile: Tile) -> Tensor:
    """Return each row's catch-up matrix, shaped [rows, 2, 2, 1] to multiply rows with."""
    matrices = lag.ring.index_select(0, lag.last[tile.rows] % len(lag.ring))
    return matrices.to(working_dtype(lag.momentum))[..., None]


def adam_corrections(step: AdamStep, tile: Tile, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return each row's bias-corrected learning rate, and the factor on its root mean square."""
    count = step.row_steps[tile.rows].double() + 1
    return (step.lr / (1 - step.beta1**count)).to(dtype), (1 - step.beta2**count).rsqrt().to(dtype)


def write(table: Tensor, tile: Tile, values: Tensor) -> None:
    """Copy `values`, which have the table's type, into the tile's active rows."""
    if tile.ids is None:
        table[tile.rows] = values
        return
    ids = tile.ids
    if tile.active is not None:
        # To keep the shapes fixed, each inactive slot repeats an active one.
        source = torch.where(
            tile.active, torch.arange(tile.size, device=ids.device), tile.active.int().argmax()
        )
        ids = ids[source]
        values = torch.where(tile.active.any(), values[source], table[ids])
    if table.is_cpu and table.dim() == 2 and table.stride(0) * table.itemsize % 16 == 0:
        # The CPU copies one element at a time, so give it the widest type there is.
        table, values = table.view(torch.complex128), values.view(torch.complex128)
    table.index_copy_(0, ids, values)


def _inverse_norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_min_(MIN_NORM).reciprocal_()


def _filter_logits(z: Tensor, largest: Tensor, ceiling: float) -> Tensor:
    """Mask the logits above `ceiling`, correct each row's `largest`, and count them in each row."""
    # Few rows have any. Picking them would make a GPU wait.
    rows = (largest > ceiling).nonzero()[:, 0] if z.is_cpu else slice(None)
    counts, values = torch.zeros_like(largest), z[rows]
    above = torch.gt(values, ceiling, out=torch.empty_like(values))
    counts[rows] = above.sum(1)
    largest[rows] = values.add_(above, alpha=MASKED).amax(1)
    if z.is_cpu:
        z[rows] = values
    return counts


def _apply_gain(values: Tensor, mask: Tensor, gain: float) -> Tensor:
    """Multiply `values` in place by 1 + `gain` where `mask` is 1."""
    return values.addcmul_(values, mask, value=gain) if gain else values


def _set_in_each_row(matrix: Tensor, columns: Tensor, values: Tensor | float) -> None:
    """Set one entry in each row whose column is in range."""
    nearest = columns.clamp(0, matrix.shape[1] - 1)
    # Not scatter_, which on a CPU copies a whole bfloat16 matrix to float32 and back.
    places = torch.arange(len(matrix), device=matrix.device), nearest
    matrix[places] = torch.where(nearest == columns, values, matrix[places])
