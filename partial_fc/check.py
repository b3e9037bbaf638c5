"""A quick test of a device's kernels against the reference, to run before trusting them with a long job."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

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
OptimizerCase = tuple[Any, Any, float, dict[str, float]]
OPTIMIZERS: list[OptimizerCase] = [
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
    errors = []
    for make_head, (fused, plain, _, options) in _cases(device, compute_dtype, kernels):
        head = make_head(torch.float32)
        centers = head.centers().to("cpu", torch.float64).requires_grad_()
        errors += _errors_from_reference(head, fused(head, **options), centers, plain([centers], **options))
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
    device: torch.device | str,
    compute_dtype: torch.dtype = torch.float32,
    kernels: KernelSet = "auto",
) -> float:
    """Check that each step of a bfloat16 head is that of a float32 head, rounded stochastically.

    Return the largest share of a table's values that differ, and raise above MISROUNDED. `check_kernels`
    vouches for the float32 head. With a process group, call it on all ranks.
    """
    shares: list[float] = []
    for make_head, (fused, _, _, options) in _cases(device, compute_dtype, kernels):
        narrow, wide = make_head(torch.bfloat16), make_head(torch.float32)
        shares += _misrounded_shares(narrow, fused(narrow, **options), wide, fused(wide, **options))
    if not (share := max(shares)) <= MISROUNDED:
        raise ArithmeticError(
            f"the head's kernels on {device} store {share:.0%} of a bfloat16 table otherwise than the "
            f"reference rounds it, where {MISROUNDED:.0%} is allowed"
        )
    return share


def _cases(
    device: torch.device | str, compute_dtype: torch.dtype, kernels: KernelSet
) -> Iterator[tuple[Callable[[torch.dtype], PartialFC], OptimizerCase]]:
    """Yield each shape with each optimiser. The function builds a one-rank head, given its `state_dtype`."""
    alone = dist.new_subgroups(1)[0] if dist.is_initialized() and dist.get_world_size() > 1 else None

    def make_head(shape: tuple[int, int, int], sample_rate: float, state_dtype: torch.dtype) -> PartialFC:
        classes, dim, tile_rows = shape
        head = PartialFC(
            classes, dim, Loss(AM(0.35), t=1.2, scale=16.0), sample_rate, compute_dtype=compute_dtype,
            state_dtype=state_dtype, device=device, group=alone, kernels=kernels,
            tile_rows=tile_rows, workspace_mb=0.005,  # some tiles are kept, and some recomputed
        )  # fmt: skip
        head.load_centers(F.normalize(head.centers()) * 1.3)
        return head

    for shape, optimizer in product(SHAPES, OPTIMIZERS):
        yield partial(make_head, shape, optimizer[2]), optimizer
    if alone:
        dist.destroy_process_group(alone)


def _misrounded_shares(
    narrow: PartialFC, narrow_optimizer: FusedOptimizer, wide: PartialFC, wide_optimizer: FusedOptimizer
) -> Iterator[float]:
    """Step both heads from the bfloat16 one's state, and yield for each table the share that differs."""
    generator, device = torch.Generator().manual_seed(0), narrow.weight.device
    rows, scratch = torch.arange(narrow.num_classes), Scratch(torch.device("cpu"))
    for _ in range(STEPS):
        wide_optimizer.load_state_dict(narrow_optimizer.state_dict())
        wide.load_state_dict(narrow.state_dict())
        embeddings, labels = _draw_batch(narrow.weight.detach().cpu().float(), generator)
        for head, optimizer in (narrow, narrow_optimizer), (wide, wide_optimizer):
            head(embeddings.to(device), labels.to(device)).backward()
            optimizer.step(skip=_flag(False, device))
        keys = narrow.rounding_keys(narrow.steps)
        for stored, exact, key in zip(narrow_optimizer.tables(), wide_optimizer.tables(), keys, strict=False):
            expected = round_stochastically(exact.to("cpu", copy=True), rows, key, scratch)
            yield float((stored.cpu() != expected).float().mean())
    _check_skipping(narrow, narrow_optimizer, generator)


def _flag(skip: bool, device: torch.device) -> Tensor:
    """Return `skip` as a trainer passes it. On a GPU, the kernels then decide whether to write."""
    return torch.tensor(skip, device=device)


def _check_skipping(head: PartialFC, optimizer: FusedOptimizer, generator: torch.Generator) -> None:
    """Raise unless a step that is flagged to be skipped leaves the weights and the state as they are."""
    device, tensors = head.weight.device, [head.weight.detach(), *optimizer.state[head.weight].values()]
    before = [tensor.clone() for tensor in tensors]
    embeddings, labels = _draw_batch(head.weight.detach().cpu().float(), generator)
    head(embeddings.to(device), labels.to(device)).backward()
    optimizer.step(skip=_flag(True, device))
    if not all(map(torch.equal, tensors, before)):
        raise ArithmeticError(f"the head's kernels on {device} change it in a step that is to be skipped")


def _draw_batch(centers: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw embeddings and labels."""
    labels = torch.randint(len(centers), (BATCH,), generator=generator)
    # Near or opposite its centre, a sample has no logit at the mask's edge, where rounding would flip it.
    side = torch.where(torch.arange(BATCH) % 3 == 0, 1.0, -1.0)[:, None]
    noise = 0.03 * torch.randn(BATCH, centers.shape[1], generator=generator)
    return side * F.normalize(centers[labels]) + noise, labels


def _errors_from_reference(
    head: PartialFC, fused: FusedOptimizer, centers: Tensor, plain: torch.optim.Optimizer
) -> list[Tensor]:
    """Train the head beside the reference, and return the errors of its losses, gradients and centres."""
    generator, device, start = torch.Generator().manual_seed(0), head.weight.device, centers.detach().clone()
    errors = []
    for _ in range(STEPS):
        exact, labels = _draw_batch(centers.detach(), generator)
        exact.requires_grad_()
        embeddings = exact.detach().to(device, torch.float32).requires_grad_()

        loss = head(embeddings, labels.to(device))
        expected = reference.loss(exact, centers, labels, head.loss, sampled=head.sampled.cpu())
        loss.backward()
        fused.step(skip=_flag(False, device))
        fused.zero_grad()
        expected.backward()
        plain.step()
        plain.zero_grad()
        errors += [_relative_error(loss, expected), _relative_error(embeddings.grad, exact.grad)]
    _check_skipping(head, fused, generator)
    return [*errors, _relative_error(head.centers().cpu() - start, centers - start)]


def _relative_error(actual: Tensor | None, expected: Tensor | None) -> Tensor:
    assert actual is not None and expected is not None
    return ((actual.cpu() - expected).norm() / expected.norm()).detach()
