"""A quick test of a device's kernels against the reference, to run before trusting them with a long job."""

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
from .optim import SGD, AdamW

# The error allowed, as a fraction of the norm. bfloat16 rounds a logit near 16 by up to 0.06, and so its
# probability by 6%; over a batch that averages out to about 1%. TF32 and float16 are 8 times as precise.
TOLERANCE = {torch.float32: 5e-3, torch.float16: 5e-3, torch.bfloat16: 4e-2}

BATCH, STEPS = 19, 3
# Classes, dimension and rows in a tile. Triton compiles other code for odd sizes than for the usual ones.
SHAPES = [(203, 45, 75), (4608, 512, 2560)]
OPTIMIZERS: list[tuple[Any, Any, float, dict[str, float]]] = [
    (SGD, torch.optim.SGD, 0.5, {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.005}),
    # A large eps keeps Adam from magnifying the rounding of gradients near zero.
    (AdamW, torch.optim.AdamW, 1.0, {"lr": 0.1, "eps": 0.1, "weight_decay": 0.02}),
]


def check_kernels(
    device: torch.device | str,
    compute_dtype: torch.dtype = torch.float32,
    kernels: KernelSet = "auto",
) -> float:
    """Train a small head with each optimiser, and return its largest error. It raises above TOLERANCE.

    With a process group, call it on all ranks.
    """
    alone = dist.new_subgroups(1)[0] if dist.is_initialized() and dist.get_world_size() > 1 else None
    errors = []
    for (classes, dim, tile_rows), (fused, plain, sample_rate, options) in product(SHAPES, OPTIMIZERS):
        head = PartialFC(
            classes, dim, Loss(AM(0.35), t=1.2, scale=16.0), sample_rate, compute_dtype=compute_dtype,
            device=device, dtype=torch.float32, group=alone, kernels=kernels,
            tile_rows=tile_rows, workspace_mb=0.005,  # some tiles are kept, and some recomputed
        )  # fmt: skip
        head.load_centers(F.normalize(head.centers()) * 1.3)
        centers = head.centers().to("cpu", torch.float64).requires_grad_()
        errors += _compare(head, fused(head, **options), centers, plain([centers], **options))
    if alone:
        dist.destroy_process_group(alone)

    error = float(torch.stack(errors).max())
    if not error <= TOLERANCE[compute_dtype]:
        raise ArithmeticError(
            f"the head's kernels on {device} differ from the reference by {error:.2g} of the norm, "
            f"where {compute_dtype} allows {TOLERANCE[compute_dtype]:g}"
        )
    return error


def _compare(
    head: PartialFC, fused: torch.optim.Optimizer, centers: Tensor, plain: torch.optim.Optimizer
) -> list[Tensor]:
    generator, device, start = torch.Generator().manual_seed(0), head.weight.device, centers.detach().clone()
    errors = []
    for _ in range(STEPS):
        labels = torch.randint(head.num_classes, (BATCH,), generator=generator)
        # Near or opposite its centre, a sample has no logit at the mask's edge, where rounding would flip it.
        side = torch.where(torch.arange(BATCH) % 3 == 0, 1.0, -1.0)[:, None]
        noise = 0.03 * torch.randn(BATCH, head.dim, generator=generator)
        exact = (side * F.normalize(centers.detach()[labels]) + noise).requires_grad_()
        embeddings = exact.detach().to(device, torch.float32).requires_grad_()

        loss = head(embeddings, labels.to(device))
        expected = reference.loss(exact, centers, labels, head.loss, sampled=head.sampled.cpu())
        for value, optimizer in (loss, fused), (expected, plain):
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
        errors += [_error(loss, expected), _error(embeddings.grad, exact.grad)]
    return [*errors, _error(head.centers().cpu() - start, centers - start)]


def _error(actual: Tensor | None, expected: Tensor | None) -> Tensor:
    assert actual is not None and expected is not None
    return ((actual.cpu() - expected).norm() / expected.norm()).detach()
