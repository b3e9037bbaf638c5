"""The loss family: a margin on the target, a boost on the support vectors, a weight on each sample.

Margins and mining see one number per sample, so they are plain torch and autograd differentiates them.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor, nn

from .margin_call import Margin, is_margin

# The angle's derivative is infinite at a cosine of 1 or -1.
COSINE_LIMIT = 1 - 1e-7


def _require(condition: bool, rule: str, value: object) -> None:
    if not condition:
        raise ValueError(f"{rule}, not {value!r}")


def _angle(cosine: Tensor) -> Tensor:
    return cosine.clamp(-COSINE_LIMIT, COSINE_LIMIT).acos()


@dataclass(frozen=True)
class AM:
    """Additive cosine margin (AM-Softmax, CosFace): cos θ - m."""

    m: float = 0.35

    def __post_init__(self) -> None:
        _require(0 <= self.m <= 2, "AM's m must be from 0 to 2", self.m)

    def __call__(self, cosine: Tensor, steps: float) -> Tensor:
        return cosine - self.m


@dataclass(frozen=True)
class Arc:
    """Additive angular margin (ArcFace): cos(θ + m), with m in radians.

    `straight_through` is arcface_torch's form: the gradient is that of the plain cosine, and there is no
    special case past π.
    """

    m: float = 0.5
    straight_through: bool = False

    def __post_init__(self) -> None:
        _require(0 <= self.m <= math.pi / 2, "Arc's m must be from 0 to pi/2 radians", self.m)

    def __call__(self, cosine: Tensor, steps: float) -> Tensor:
        if self.straight_through:
            constant = cosine.detach()
            return (constant.clamp(-1, 1).acos() + self.m).cos() + (cosine - constant)
        return Combined(1, 0, self.m)(cosine, steps)


@dataclass(frozen=True)
class Combined:
    """cos(m1 θ + m3) - m2. InsightFace swaps the names m2 and m3."""

    m1: float = 1.0
    m2: float = 0.2
    m3: float = 0.3

    def __post_init__(self) -> None:
        _require(0 < self.m1 < math.inf, "Combined's m1 must be positive", self.m1)
        _require(0 <= self.m2 <= 2, "Combined's m2 must be from 0 to 2", self.m2)
        _require(0 <= self.m3 <= math.pi / 2, "Combined's m3 must be from 0 to pi/2 radians", self.m3)

    def __call__(self, cosine: Tensor, steps: float) -> Tensor:
        angle = self.m1 * _angle(cosine) + self.m3
        # Past pi the cosine would rise again, so a fixed penalty takes over.
        excess = math.pi - (math.pi - self.m3) / self.m1
        return torch.where(angle <= math.pi, angle.cos(), cosine - excess * math.sin(excess)) - self.m2


@dataclass(frozen=True)
class Sphere:
    """Multiplicative angular margin (A-Softmax), blended with λ parts of the plain cosine.

    λ = max(lambda_min, lambda_start / (1 + decay n)²) in the n-th optimiser step, counted from 1.
    """

    m: int = 4
    lambda_start: float = 1000.0
    lambda_min: float = 5.0
    decay: float = 1e-4

    def __post_init__(self) -> None:
        _require(self.m in range(1, 17), "Sphere's m must be a whole number from 1 to 16", self.m)
        annealing = self.lambda_start, self.lambda_min, self.decay
        _require(all(0 <= x < math.inf for x in annealing), "Sphere's annealing must be 0 or more", annealing)

    def __call__(self, cosine: Tensor, steps: float) -> Tensor:
        # Chebyshev's recurrence gives cos(m θ) with a finite derivative everywhere.
        before, multiple = torch.ones_like(cosine), cosine
        for _ in range(int(self.m) - 1):
            before, multiple = multiple, 2 * cosine * multiple - before
        turns = (self.m * _angle(cosine.detach()) / math.pi).floor()
        monotone = (1 - 2 * (turns % 2)) * multiple - 2 * turns
        blend = max(self.lambda_min, self.lambda_start / (1 + self.decay * (steps + 1)) ** 2)
        return (blend * cosine + monotone) / (1 + blend)


@dataclass(frozen=True)
class Focal:
    """Weights each sample by (1 - p)^gamma, where p is the probability of its class."""

    gamma: float = 2.0

    def __post_init__(self) -> None:
        _require(0 <= self.gamma < math.inf, "Focal's gamma must be 0 or more", self.gamma)

    def __call__(self, losses: Tensor) -> Tensor:
        # The power's derivative is infinite at 0 for gamma below 1.
        miss = (-torch.expm1(-losses)).clamp_min(torch.finfo(losses.dtype).tiny)
        return (miss**self.gamma * losses).mean()


@dataclass(frozen=True)
class Hard:
    """Averages the hardest fraction of the global batch. A tie goes to the earlier sample."""

    keep: float = 0.9

    def __post_init__(self) -> None:
        _require(0 < self.keep <= 1, "Hard's keep must be above 0 and at most 1", self.keep)

    def __call__(self, losses: Tensor) -> Tensor:
        count = max(1, int(Fraction(str(self.keep)) * len(losses)))  # 0.29 * 100 is 28.99... in floats
        return losses.sort(descending=True, stable=True).values[:count].mean()


Mining = Focal | Hard


@dataclass(frozen=True)
class Loss:
    """Softmax over `scale` times the cosines, with `margin` applied to the target's.

    A support vector is another class whose cosine c exceeds the margined target's. Its cosine becomes
    t c + t - 1, or c + t - 1 if `fixed`, so `t=1` turns support vectors off. t rises from 1 over the first
    `t_ramp` optimiser steps.

    A margin is any callable `(cosine, steps) -> target cosine`, which the head calls once per batch with the
    global batch's target cosines. If it has a parameter `norms`, it gets the embeddings' L2 norms there. If
    it is an `nn.Module`, its buffers are part of the head's state.
    """

    margin: Margin | None = None
    t: float = 1.0
    scale: float = 30.0
    mining: Mining | None = None
    t_ramp: int = 0
    fixed: bool = False

    def __post_init__(self) -> None:
        rule = "margin must be like AM(0.35), a callable of (cosine, steps), or None"
        _require(self.margin is None or is_margin(self.margin), rule, self.margin)
        if isinstance(self.margin, nn.Module):
            learnt = [name for name, value in self.margin.named_parameters() if value.requires_grad]
            _require(not learnt, "no optimiser trains a margin, so its state must be buffers", learnt)
        _require(isinstance(self.mining, Mining | None), "mining must be like Focal(2), or None", self.mining)
        _require(1 <= self.t < math.inf, "t must be 1 or more (MV-Softmax's 0.2 is 1.2 here)", self.t)
        _require(0 < self.scale < math.inf, "scale must be positive", self.scale)
        _require(self.t_ramp >= 0, "t_ramp must be 0 or more", self.t_ramp)

    def t_after(self, steps: float) -> float:
        """The t in force after `steps` optimiser steps."""
        return 1 + (self.t - 1) * steps / self.t_ramp if steps < self.t_ramp else self.t

    def _mean(self, losses: Tensor) -> Tensor:
        return self.mining(losses) if self.mining else losses.mean()
