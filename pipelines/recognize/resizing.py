"""Progressive resizing: the backbone trains on smaller crops first, which take far less arithmetic."""

import torch.nn.functional as F
from torch import Tensor

from .config import FaceConfig


def side_at(config: FaceConfig, position: float, length: int) -> int:
    """Return the side of the crops at `position` of a schedule of `length` steps.

    The very first step has the full side, so that a batch too large for the device fails at once.
    """
    return sides_from(config, position, length)[0] if position > 0 else config.model.side


def sides_from(config: FaceConfig, position: float, length: int) -> list[int]:
    """Return the sides that a run has from `position` on, in their order."""
    sides, until = config.resize.sides, config.resize.steps(length)
    return [*(sides[int(position * len(sides) / until) :] if position < until else ()), config.model.side]


def shrink(images: Tensor, side: int) -> Tensor:
    """Return a batch of square images at `side`, without aliasing."""
    return (
        images if images.shape[-1] == side else F.interpolate(images, side, mode="bilinear", antialias=True)
    )
