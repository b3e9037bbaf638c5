"""A quick test of a device's kernels against the reference, to run before trusting them with a long job."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from . import reference
from .head import PartialFC
from .kernels import KernelSet
from .losses import AM, Loss
from .optim import SGD, AdamW, FusedOptimizer
from .rounding import round_stochastically
from .workspace import Scratch

# The error allowed, as a fraction of the norm. bfloat16 rounds a logit near 16 by up to 0.06, and so its
# probability by 6%; over a batch that averages out to about 1%. TF32 and float16 are 8 times as precise.
TOLERANCE = {torch.float32: 5e-3, torch.float16: 5e-3, torch.bfloat16: 4e-2}
# The share of a bfloat16 table that may be rounded the other way, which sums in another order cause.
# Wrong random bits, or rounding to nearest, change a quarter or more of the values that a step writes.
MISROUNDED = 0.03

BATCH, STEPS = 19, 3
# Classes, dimension and rows in a tile. Triton compiles other code for odd sizes than for the usual ones.
SHAPES = [(203, 45, 75), (4608, 512, 2560)]
# The fused optimiser, torch's own, the sample rate and the options.
OPTIMIZERS: list[tuple[Any, Any, float, dict[str, float]]] = [
    (SGD, torch.optim.SGD, 0.5, {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.005}),
    # A large eps keeps Adam from magnifying the rounding of gradients near zero.
    (AdamW, torch.optim.AdamW, 1.0, {"lr": 0.1, "eps": 0.1, "weight_decay": 0.02}),
]


def check_kernels(
    device: torch.device | str,
    compute_dtype: torch.dtype = torch.float32,
    kernels: KernelSet = "auto",
    state_dtype: torch.dtype = torch.float32,
) -> float:
    """Train a small head with each optimiser, and return its largest error. It raises above TOLERANCE.

    A `state_dtype` of bfloat16 adds `check_rounding`. With a process group, call it on all ranks.
    """
    errors = [error for case in _cases(device, compute_dtype, kernels) for error in _reference_errors(case)]
    if state_dtype == torch.bfloat16:
        check_rounding(device, compute_dtype, kernels)

    error = float(torch.stack(errors).max())
    if not error <= TOLERANCE[compute_dtype]:
        raise ArithmeticError(
            f"the head's kernels on {device} differ from the reference by {error:.2g} of the norm, "
            f"where {compute_dtype} allows {TOLERANCE[compute_dtype]:g}"
        )
    return error


def check_rounding(
    device: torch.device | str, compute_dtype: torch.dtype, kernels: KernelSet = "auto"
) -> float:
    """Check that each step of a bfloat16 head is that of a float32 head, rounded stochastically.

    Return the largest share of a table's values that differ, and raise above MISROUNDED. `check_kernels`
    vouches for the float32 head. With a process group, call it on all ranks.
    """
    shares = [share for case in _cases(device, compute_dtype, kernels) for share in _misrounded_shares(case)]
    if not (share := max(shares)) <= MISROUNDED:
        raise ArithmeticError(
            f"the head's kernels on {device} store {share:.0%} of a bfloat16 table otherwise than the "
            f"reference rounds it, where {MISROUNDED:.0%} is allowed"
        )
    return share


class _Case(NamedTuple):
    """The makers of a small head on one rank, of its fused optimiser, and of torch's own."""

    head: Callable[..., PartialFC]
    fused: Callable[[PartialFC], FusedOptimizer]
    plain: Callable[[list[Tensor]], torch.optim.Optimizer]

    def build(self, state_dtype: torch.dtype) -> tuple[PartialFC, FusedOptimizer]:
        head = self.head(state_dtype=state_dtype)
        head.load_centers(F.normalize(head.centers()) * 1.3)
        return head, self.fused(head)


def _cases(device: torch.device | str, compute_dtype: torch.dtype, kernels: KernelSet) -> Iterator[_Case]:
    """Yield each shape with each optimiser."""
    alone = dist.new_subgroups(1)[0] if dist.is_initialized() and dist.get_world_size() > 1 else None
    for (classes, dim, tile_rows), (fused, plain, sample_rate, options) in product(SHAPES, OPTIMIZERS):
        head = partial(
            PartialFC, classes, dim, Loss(AM(0.35), t=1.2, scale=16.0), sample_rate,
            compute_dtype=compute_dtype, device=device, group=alone, kernels=kernels,
            tile_rows=tile_rows, workspace_mb=0.005,  # some tiles are kept, and some recomputed
        )  # fmt: skip
        yield _Case(head, partial(fused, **options), partial(plain, **options))
    if alone:
        dist.destroy_process_group(alone)


def _reference_errors(case: _Case) -> Iterator[Tensor]:
    """Train a head beside the reference, and yield the errors of its losses, gradients and centres."""
    (head, fused), generator = case.build(torch.float32), torch.Generator().manual_seed(0)
    start = head.centers().to("cpu", torch.float64)
    centers = start.clone().requires_grad_()
    plain = case.plain([centers])
    for _ in range(STEPS):
        exact, labels = _draw_batch(centers.detach(), generator)
        embeddings = exact.float().requires_grad_()
        exact.requires_grad_()
        loss = _step(head, fused, embeddings, labels)
        expected = reference.loss(exact, centers, labels, head.loss, sampled=head.sampled.cpu())
        expected.backward()
        plain.step()
        plain.zero_grad()
        yield from (_relative_error(loss, expected), _relative_error(embeddings.grad, exact.grad))
    _check_skipping(head, fused, generator)
    yield _relative_error(head.centers().cpu() - start, centers - start)


def _misrounded_shares(case: _Case) -> Iterator[float]:
    """Step a bfloat16 and a float32 head from one state, and yield for each table the share that differs."""
    (narrow, narrow_optimizer), (wide, wide_optimizer) = case.build(torch.bfloat16), case.build(torch.float32)
    generator = torch.Generator().manual_seed(0)
    rows, scratch = torch.arange(narrow.num_classes), Scratch(torch.device("cpu"))
    for _ in range(STEPS):
        wide_optimizer.load_state_dict(narrow_optimizer.state_dict())
        wide.load_state_dict(narrow.state_dict())
        batch = _draw_batch(narrow.weight.detach().cpu().float(), generator)
        _step(narrow, narrow_optimizer, *batch)
        _step(wide, wide_optimizer, *batch)
        keys = narrow.rounding_keys(narrow.steps)
        for stored, exact, key in zip(narrow_optimizer.tables(), wide_optimizer.tables(), keys, strict=False):
            expected = round_stochastically(exact.to("cpu", copy=True), rows, key, scratch)
            yield float((stored.cpu() != expected).float().mean())
    _check_skipping(narrow, narrow_optimizer, generator)


def _check_skipping(head: PartialFC, optimizer: FusedOptimizer, generator: torch.Generator) -> None:
    """Raise unless a step that is flagged to be skipped leaves the weights and the state as they are."""
    device, tensors = head.weight.device, [head.weight.detach(), *optimizer.state[head.weight].values()]
    before = [tensor.clone() for tensor in tensors]
    _step(head, optimizer, *_draw_batch(head.weight.detach().cpu().float(), generator), skip=True)
    if not all(map(torch.equal, tensors, before)):
        raise ArithmeticError(f"the head's kernels on {device} change it in a step that is to be skipped")


def _step(head: PartialFC, fused: FusedOptimizer, x: Tensor, labels: Tensor, skip: bool = False) -> Tensor:
    """Train on a batch from the CPU, and return its loss."""
    device = head.weight.device
    loss = head(x.to(device), labels.to(device))
    loss.backward()
    fused.step(skip=_flag(skip, device))
    return loss


def _flag(skip: bool, device: torch.device) -> Tensor:
    """Return `skip` as a trainer passes it. On a GPU, the kernels then decide whether to write."""
    return torch.tensor(skip, device=device)


def _draw_batch(centers: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw embeddings and labels."""
    labels = torch.randint(len(centers), (BATCH,), generator=generator)
    # Near or opposite its centre, a sample has no logit at the mask's edge, where rounding would flip it.
    side = torch.where(torch.arange(BATCH) % 3 == 0, 1.0, -1.0)[:, None]
    noise = 0.03 * torch.randn(BATCH, centers.shape[1], generator=generator)
    return side * F.normalize(centers[labels]) + noise, labels


def _relative_error(actual: Tensor | None, expected: Tensor | None) -> Tensor:
    assert actual is not None and expected is not None
    return ((actual.cpu() - expected).norm() / expected.norm()).detach()
