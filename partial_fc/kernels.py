"""The interface of the kernels that work on one tile. The three *_kernels.py files implement it.

A tile is a block of this rank's class centres, scored against the global batch. Its logits have one row per
sample and one column per class. Tables in bfloat16 are read as float32, and rounded once, when stored.
"""

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from .rounding import NO_KEYS, RoundingKeys

KernelSet = Literal["auto", "torch", "triton", "cpp"]

# The value of a logit that takes no part. It is finite, because it is multiplied by masks of zeros.
MASKED = -1e30
# The smallest norm that is divided by, as in torch.nn.functional.normalize.
MIN_NORM = 1e-12
# The smallest factor that `apply_upstream` divides by, as a fraction of the target logit's gradient.
MIN_FACTOR = 1e-12
# How far below the target logit the shift of a float16 tile can be.
LOWEST_SHIFT = -40.0
# The largest gradient that a float16 tile stores for a target logit. With less, the sample's other logit
# gradients would underflow sooner; with more, its weighted embedding would.
MAX_TARGET_GRAD = 32.0


class Tile(NamedTuple):
    """A block of a shard's rows that the kernels process together."""

    start: int  # its first slot in the sample
    size: int
    ids: Tensor | None = None  # its rows of the shard; None when they are start, start + 1, ...
    active: Tensor | None = None  # rows that are false here are neither scored nor written, and may repeat

    @property
    def rows(self) -> Tensor | slice:
        """The index that selects the tile's rows from a table."""
        return slice(self.start, self.start + self.size) if self.ids is None else self.ids

    def row_ids(self, device: torch.device) -> Tensor:
        """Return `rows` as a tensor, also where they are consecutive."""
        stop = self.start + self.size
        return torch.arange(self.start, stop, device=device) if self.ids is None else self.ids


class Lag(NamedTuple):
    """Deferred SGD updates. A row's (weight, momentum) catches up through ring[last[row] % len(ring)]."""

    momentum: Tensor
    last: Tensor
    ring: Tensor


class Boost(NamedTuple):
    """The boost on support vectors: a logit z becomes z + gain z + offset."""

    gain: float
    offset: float


class TargetClasses(NamedTuple):
    """A batch's target classes, and the rules for the logits of all other classes."""

    slots: Tensor  # each sample's target, as a slot of the sample of classes
    logit: Tensor  # its logit, after the margin
    boost: Boost | None  # for the logits above that one
    ceiling: float | None  # logits above it are filtered


class Running(NamedTuple):
    """The online softmax: each sample's statistics over the negative classes of the tiles so far."""

    hardest: Tensor  # the largest negative logit, before any boost or filter
    maximum: Tensor  # the running maximum of the boosted logits and the target logit
    total: Tensor  # the sum of exp(logit - maximum)
    boosted: Tensor  # the number of support vectors


class Upstream(NamedTuple):
    """What the backward pass gives the update for each sample.

    That is its maximum over all ranks, and the loss's gradients by its total and by its target logit.
    """

    maximum: Tensor
    total_grad: Tensor
    target_grad: Tensor


class SgdRule(NamedTuple):
    """The hyperparameters of one SGD step."""

    lr: float
    momentum: float
    weight_decay: float


class AdamRule(NamedTuple):
    """The hyperparameters of one AdamW step."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class Kernels(Protocol):
    """The passes over a tile around its matrix products."""

    def gather(self, weight: Tensor, lag: Lag | None, tile: Tile, out: Tensor) -> None:
        """Write the tile's rows to `out`, up to date and L2-normalised. The shard is left as it is."""

    def exponentiate(
        self, logits: Tensor, tile: Tile, targets: TargetClasses, running: Running
    ) -> tuple[Tensor, Tensor]:
        """Add a tile to the online softmax `running`. It skips the targets, and boosts support vectors.

        A logit above the ceiling is filtered: it counts as 0, is not boosted, and has no gradient.

        Each logit is overwritten by its unnormalised gradient, the derivative of exp(boosted logit - shift).
        The shift is the new running maximum. In float16 it is the sample's largest logit in this tile, so
        that small gradients survive. Returns the factor that rescales sums over the earlier tiles to the new
        maximum, and the shift.
        """

    def apply_upstream(
        self,
        logit_grads: Tensor,
        shift: Tensor,
        tile: Tile,
        target_slots: Tensor,
        up: Upstream,
        x: Tensor,
        out: Tensor,
    ) -> None:
        """Make logit_gradsᵀ out the gradient of the tile's normalised rows, with no pass over the tile.

        A sample's true logit gradients are the stored ones, which refer to `shift`, times one factor. So
        `out` gets its embedding `x` times that factor, and its target's entry gets the target logit's
        gradient divided by it. In float16, if that quotient would exceed MAX_TARGET_GRAD, the sample's shift
        is first raised in place.
        """

    def sgd(
        self,
        weight: Tensor,
        momentum: Tensor,
        lag: Lag | None,
        tile: Tile,
        unit_grad: Tensor,
        rule: SgdRule,
        keys: RoundingKeys = NO_KEYS,
    ) -> None:
        """Bring the tile's rows up to date and step them, given the gradient of the normalised rows."""

    def adamw(
        self,
        weight: Tensor,
        mean: Tensor,
        square: Tensor,
        steps: Tensor,
        tile: Tile,
        unit_grad: Tensor,
        rule: AdamRule,
        keys: RoundingKeys = NO_KEYS,
    ) -> None:
        """Step the tile's rows. `steps` holds each row's step count, which the caller increments."""

    def store_rows(self, table: Tensor, tile: Tile, values: Tensor, key: int) -> None:
        """Store the tile's active rows, with stochastic rounding in bfloat16. It may overwrite `values`."""
