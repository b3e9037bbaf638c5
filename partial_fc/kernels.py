"""The passes over one tile, as an interface. The three *_kernels.py implement it.

A tile is some rows of the shard against the whole batch. Its logits have a row for each sample.
"""

from typing import Literal, NamedTuple, Protocol

from torch import Tensor

KernelSet = Literal["auto", "torch", "triton", "cpp"]

# Stands for a logit that takes no part. It is finite, because a mask of zeros multiplies it.
ABSENT = -1e30
# The least norm that is divided by, as in torch.nn.functional.normalize.
LEAST_NORM = 1e-12
# The least factor, as a share of the target's gradient, that `weigh` divides by.
LEAST_FACTOR = 1e-12
# How far below the target's logit the level of a float16 tile can be.
LOWEST_LEVEL = -40.0
# The largest slope of a target in float16. With less, the other slopes of its sample would underflow sooner;
# with more, its weighed embedding would.
STEEPEST_TARGET = 32.0


class Tile(NamedTuple):
    start: int  # its first slot in the sample
    size: int
    ids: Tensor | None = None  # its rows of the shard; None when they are start, start + 1, ...
    active: Tensor | None = None  # rows that are false here are neither scored nor written, and may repeat

    @property
    def rows(self) -> Tensor | slice:
        return slice(self.start, self.start + self.size) if self.ids is None else self.ids


class Lag(NamedTuple):
    """What brings a row up to date: the 2x2 matrix ring[last[row] % len(ring)] on its (weight, momentum)."""

    momentum: Tensor
    last: Tensor
    ring: Tensor


class Boost(NamedTuple):
    """A support vector's logit z becomes z + gain z + offset."""

    gain: float
    offset: float


class Running(NamedTuple):
    """Each sample's statistics over the other classes so far."""

    hardest: Tensor  # the largest logit before any boost
    peak: Tensor  # the largest logit after it, or the target's if that is larger
    total: Tensor  # the sum of exp(logit - peak)
    boosted: Tensor  # the number of support vectors


class Upstream(NamedTuple):
    """For each sample: its peak over all ranks, and the gradients of its total and its target's logit."""

    peak: Tensor
    total_grad: Tensor
    target_grad: Tensor


class SgdRule(NamedTuple):
    lr: float
    momentum: float
    weight_decay: float


class AdamRule(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class Kernels(Protocol):
    def gather(self, weight: Tensor, lag: Lag | None, tile: Tile, out: Tensor) -> None:
        """Write the tile's rows to `out`, up to date and of length 1. The shard is left as it is."""

    def exponentiate(
        self, logits: Tensor, tile: Tile, targets: Tensor, bar: Tensor, boost: Boost | None, running: Running
    ) -> tuple[Tensor, Tensor]:
        """Add a tile to `running`, boosting the logits above `bar` and leaving out the slots `targets`.

        Each logit is replaced by its slope: the derivative of exp(boosted logit - level). The level is the
        new peak. In float16 it is the sample's largest logit in this tile, so that small slopes survive.
        Returns the factor that takes sums over the earlier tiles to the new peak, and the level.
        """

    def weigh(
        self, slopes: Tensor, level: Tensor, tile: Tile, targets: Tensor, up: Upstream, x: Tensor, out: Tensor
    ) -> None:
        """Make slopesᵀ out the gradient of the tile's unit rows, without another pass over the slopes.

        A sample's logit gradient is its slopes, which refer to `level`, times one factor. So `out` gets its
        embedding `x` times that factor, and the slope of its target gets that gradient over the factor.
        In float16, a sample whose quotient would pass STEEPEST_TARGET first has its level raised, in place.
        """

    def sgd(
        self, weight: Tensor, momentum: Tensor, lag: Lag | None, tile: Tile, unit_grad: Tensor, rule: SgdRule
    ) -> None:
        """Bring the tile's rows up to date and step them, given the gradient of their unit vectors."""

    def adamw(
        self,
        weight: Tensor,
        mean: Tensor,
        square: Tensor,
        steps: Tensor,
        tile: Tile,
        unit_grad: Tensor,
        rule: AdamRule,
    ) -> None:
        """Step the tile's rows. `steps` holds how many each row has had, and the caller counts this one."""
