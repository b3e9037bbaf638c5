"""The interface of the kernels that work on one tile. The three *_kernels.py files implement it.

A tile is a block of this rank's class centres, scored against the global batch. Its logits have one row per
sample and one column per class. Tables in bfloat16 are read as float32, and rounded once, when stored.
"""

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from .rounding import RoundingKeys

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
    clock: Tensor  # the steps that were applied


def ring_arguments(lag: Lag | None) -> tuple[Tensor | None, Tensor | None, int]:
    """Return `last`, `ring` and the ring's size, as a compiled kernel takes them."""
    return (lag.last, lag.ring, len(lag.ring)) if lag else (None, None, 0)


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
    """What the forward and backward passes give the update for each sample."""

    target_slots: Tensor
    maximum: Tensor  # over all ranks
    total_grad: Tensor  # the loss's gradient by the sample's total
    target_grad: Tensor  # and by its target logit
    x: Tensor  # its embedding, normalised and scaled


class SgdStep(NamedTuple):
    """One SGD step: the tables that it changes, and its hyperparameters."""

    weight: Tensor
    momentum_buffer: Tensor
    lag: Lag | None
    keys: RoundingKeys
    lr: float
    momentum: float
    weight_decay: float

    @property
    def scalars(self) -> tuple[float, ...]:
        """The last arguments of a compiled kernel."""
        return float(self.lr), float(self.momentum), float(self.weight_decay), *self.keys[:2]


class AdamStep(NamedTuple):
    """One AdamW step: the tables that it changes, and its hyperparameters."""

    weight: Tensor
    mean: Tensor
    square: Tensor
    row_steps: Tensor  # each row's step count, which the caller increments
    keys: RoundingKeys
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

    def apply_upstream(self, grads: Tensor, shift: Tensor, tile: Tile, up: Upstream, out: Tensor) -> None:
        """Make gradsᵀ out the gradient of the tile's normalised rows, with no pass over the tile.

        A sample's true logit gradients are those in `grads`, which refer to `shift`, times one factor. So
        `out` gets its embedding times that factor, and its target's entry gets the target logit's
        gradient divided by it. In float16, if that quotient would exceed MAX_TARGET_GRAD, the sample's shift
        is first raised in place.
        """

    def sgd(self, step: SgdStep, tile: Tile, unit_grad: Tensor) -> None:
        """Bring the tile's rows up to date and step them, given the gradient of the normalised rows."""

    def adamw(self, step: AdamStep, tile: Tile, unit_grad: Tensor) -> None:
        """Step the tile's rows, given the gradient of the normalised rows."""

    def store_rows(self, table: Tensor, tile: Tile, values: Tensor, key: int) -> None:
        """Store the tile's active rows, with stochastic rounding in bfloat16. It may overwrite `values`."""
