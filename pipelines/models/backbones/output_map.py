"""The step that lets a backbone train on crops smaller than `model.side`."""

import torch.nn.functional as F
from torch import Tensor, nn


class ResizeMap(nn.Module):
    """Resizes the last feature map to the side that the output layer takes. At that side it does nothing."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, maps: Tensor) -> Tensor:
        return resized(maps, self.side)


def resized(maps: Tensor, side: int) -> Tensor:
    """Return square NCHW maps at `side`, by bilinear interpolation."""
    return maps if maps.shape[-1] == side else F.interpolate(maps, (side, side), mode="bilinear")


def flatten(side: int) -> nn.Module:
    """Return an `nn.Flatten` for maps of `side`, which resizes any others first."""
    return nn.Sequential(ResizeMap(side), nn.Flatten())
