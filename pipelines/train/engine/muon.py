"""Muon (Jordan et al. 2024): momentum, made orthogonal for each weight matrix.

torch's own takes no convolutions, and multiplies in bfloat16, which most CPUs only emulate.
"""

import math

import torch
from torch import Tensor

from ...runtime.hardware.precision import has_bfloat16

NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
ROUNDS = 5
MIN_SIDE = 16  # thinner matrices are mostly output layers, whose rows differ in scale
ADAMW_STEP_SIZE = 0.2  # root mean square (Liu et al. 2025), so that one learning rate serves both


class Muon(torch.optim.AdamW):
    """The Muon optimiser for weight matrices. Vectors and thin matrices are left to AdamW."""

    found_inf: Tensor | None = None
    """1 on the device if the next step must change nothing, as for torch's fused optimisers."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            momentum = group["betas"][0]
            skip = group["params"][0].new_zeros(()) if self.found_inf is None else self.found_inf
            is_skipped, moves = skip.bool(), 1 - skip
            share, kept = moves * (1 - momentum), 1 - moves * (group["lr"] * group["weight_decay"])
            for weight in group["params"]:
                if weight.grad is None or not is_orthogonalised(weight):
                    continue
                if "exp_avg" not in (state := self.state[weight]):
                    state["exp_avg"] = torch.zeros_like(weight)
                gradient = weight.grad.masked_fill_(is_skipped, 0)
                ahead = gradient.lerp(state["exp_avg"].lerp_(gradient, share), momentum)
                direction = orthogonal(ahead.flatten(1))
                size = group["lr"] * ADAMW_STEP_SIZE * math.sqrt(max(direction.shape))
                weight.mul_(kept).addcmul_(direction.reshape(weight.shape), moves, value=-size)
                weight.grad = None
        super().step()


def is_orthogonalised(weight: Tensor) -> bool:
    return weight.ndim >= 2 and min(weight.flatten(1).shape) >= MIN_SIDE


def orthogonal(matrix: Tensor) -> Tensor:
    """Return the matrix with its singular values brought near 1. A GPU computes it in bfloat16 if it can."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonal(matrix.T).T
    first, third, fifth = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    if matrix.is_cuda and has_bfloat16(matrix.device):
        matrix = matrix.bfloat16()
    for _ in range(ROUNDS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=third, alpha=fifth), matrix, beta=first
        )
    return matrix
