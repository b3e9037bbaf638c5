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
# AdaFace's published constants.
ADAFACE_EPS, ADAFACE_MAX_NORM, ADAFACE_AVERAGING = 1e-3, 100.0, 0.01


def require(condition: bool, rule: str, value: object) -> None:
    """Refuse an argument that breaks a rule."""
    if not condition:
        raise ValueError(f"{rule}, not {value!r}")


def _angle(cosine: Tensor) -> Tensor:
    return cosine.clamp(-COSINE_LIMIT, COSINE_LIMIT).acos()


@dataclass(frozen=True)
class AM:
    """Additive cosine margin (AM-Softmax, CosFace): cos θ - m."""

    m: float = 0.35

    def __post_init__(self) -> None:
        require(0 <= self.m <= 2, "AM's m must be from 0 to 2", self.m)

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
        require(0 <= self.m <= math.pi / 2, "Arc's m must be from 0 to pi/2 radians", self.m)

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
        require(0 < self.m1 < math.inf, "Combined's m1 must be positive", self.m1)
        require(0 <= self.m2 <= 2, "Combined's m2 must be from 0 to 2", self.m2)
        require(0 <= self.m3 <= math.pi / 2, "Combined's m3 must be from 0 to pi/2 radians", self.m3)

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
        require(self.m in range(1, 17), "Sphere's m must be a whole number from 1 to 16", self.m)
        annealing = self.lambda_start, self.lambda_min, self.decay
        require(all(0 <= x < math.inf for x in annealing), "Sphere's annealing must be 0 or more", annealing)

    def __call__(self, cosine: Tensor, steps: float) -> Tensor:
        # Chebyshev's recurrence gives cos(m θ) with a finite derivative everywhere.
        before, multiple = torch.ones_like(cosine), cosine
        for _ in range(int(self.m) - 1):
            before, multiple = multiple, 2 * cosine * multiple - before
        turns = (self.m * _angle(cosine.detach()) / math.pi).floor()
        monotone = (1 - 2 * (turns % 2)) * multiple - 2 * turns
        blend = max(self.lambda_min, self.lambda_start / (1 + self.decay * (steps + 1)) ** 2)
        return (blend * cosine + monotone) / (1 + blend)


class AdaFace(nn.Module):
    """A margin that follows image quality q, from -1 to 1: cos(θ - m q) - m (1 + q).

    q is h times the standard score of the embedding's norm, by a running mean and deviation over the global
    batches. `straight_through` is CVLface's form, whose gradient is that of the plain cosine.
    """

    norm_mean: Tensor
    norm_std: Tensor

    def __init__(self, m: float = 0.4, h: float = 0.333, straight_through: bool = False) -> None:
        super().__init__()
        require(0 <= m <= 1, "AdaFace's m must be from 0 to 1", m)
        require(0 <= h < math.inf, "AdaFace's h must be 0 or more", h)
        self.m, self.h, self.straight_through = m, h, straight_through
        self.register_buffer("norm_mean", torch.tensor(20.0))
        self.register_buffer("norm_std", torch.tensor(100.0))

    def forward(self, cosine: Tensor, steps: float, norms: Tensor) -> Tensor:
        norms = norms.clamp(ADAFACE_EPS, ADAFACE_MAX_NORM)
        self.norm_mean = self.norm_mean.to(norms).lerp(norms.mean(), ADAFACE_AVERAGING)
        if len(norms) > 1:  # one sample has no deviation
            self.norm_std = self.norm_std.to(norms).lerp(norms.std(), ADAFACE_AVERAGING)
        quality = (self.h * (norms - self.norm_mean) / (self.norm_std + ADAFACE_EPS)).clamp(-1, 1)
        given = cosine.detach() if self.straight_through else cosine
        angle = (_angle(given) - self.m * quality).clamp(ADAFACE_EPS, math.pi - ADAFACE_EPS)
        target = angle.cos() - self.m * (1 + quality)
        return target + (cosine - given) if self.straight_through else target

    def extra_repr(self) -> str:
        return f"m={self.m}, h={self.h}, straight_through={self.straight_through}"


@dataclass(frozen=True)
class Focal:
    """Weights each sample by (1 - p)^gamma, where p is the probability of its class."""

    gamma: float = 2.0

    def __post_init__(self) -> None:
        require(0 <= self.gamma < math.inf, "Focal's gamma must be 0 or more", self.gamma)

    def __call__(self, losses: Tensor) -> Tensor:
        # The power's derivative is infinite at 0 for gamma below 1.
        miss = (-torch.expm1(-losses)).clamp_min(torch.finfo(losses.dtype).tiny)
        return (miss**self.gamma * losses).mean()


@dataclass(frozen=True)
class Hard:
    """Averages the hardest fraction of the global batch. A tie goes to the earlier sample."""

    keep: float = 0.9

    def __post_init__(self) -> None:
        require(0 < self.keep <= 1, "Hard's keep must be above 0 and at most 1", self.keep)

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

    Interclass filtering: another class whose cosine exceeds `filter` is probably the same person. Its cosine
    becomes 0, with no gradient, and it is never a support vector.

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
    filter: float | None = None

    def __post_init__(self) -> None:
        rule = "margin must be like AM(0.35), a callable of (cosine, steps), or None"
        require(self.margin is None or is_margin(self.margin), rule, self.margin)
        if isinstance(self.margin, nn.Module):
            learnt = [name for name, value in self.margin.named_parameters() if value.requires_grad]
            require(not learnt, "no optimiser trains a margin, so its state must be buffers", learnt)
        require(isinstance(self.mining, Mining | None), "mining must be like Focal(2), or None", self.mining)
        require(1 <= self.t < math.inf, "t must be 1 or more (MV-Softmax's 0.2 is 1.2 here)", self.t)
        require(0 < self.scale < math.inf, "scale must be positive", self.scale)
        require(self.t_ramp >= 0, "t_ramp must be 0 or more", self.t_ramp)
        rule = "filter must be a cosine between 0 and 1, or None for no filter"
        require(self.filter is None or 0 < self.filter < 1, rule, self.filter)

    def t_after(self, steps: float) -> float:
        """The t in force after `steps` optimiser steps."""
        return 1 + (self.t - 1) * steps / self.t_ramp if steps < self.t_ramp else self.t
