"""Layers that the built-in networks share."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """Return a convolution without a bias, padded so that only its stride shrinks the maps."""
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def unit(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, relu: bool = True) -> nn.Sequential:
    """Return a convolution, its BatchNorm and a ReLU."""
    layers = conv(inputs, outputs, kernel, stride), nn.BatchNorm2d(outputs)
    return nn.Sequential(*layers, *[nn.ReLU(inplace=True)] * relu)


def ir_branch(inputs: int, width: int, stride: int, conv: Callable[..., nn.Conv2d] = conv) -> nn.Sequential:
    """Return the branch of ArcFace's improved residual (IR) block."""
    return nn.Sequential(
        nn.BatchNorm2d(inputs),
        conv(inputs, width, 3), nn.BatchNorm2d(width), nn.PReLU(width),
        conv(width, width, 3, stride), nn.BatchNorm2d(width),
    )  # fmt: skip


def output_layers(width: int, side: int, dim: int, dropout: float, bias: bool) -> dict[str, nn.Module]:
    """Return the layers from the last feature map to the embedding, under arcface_torch's names."""
    return {
        "flatten": flatten(side),
        "dropout": nn.Dropout(dropout),
        "fc": nn.Linear(width * side**2, dim, bias),
        "features": nn.BatchNorm1d(dim),
    }


class ResizeMap(nn.Module):
    """Resizes the last feature map to the side that the output layer takes, so smaller crops train too."""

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
