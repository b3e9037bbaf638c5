"""MobileFaceNet (Chen et al. 2018). Layer names and widths are arcface_torch's, so weights fit."""

import math
from collections import OrderedDict

from torch import Tensor, nn


class Chain(nn.Module):
    """Layers in a row, under the name `layers`, with or without a shortcut around them."""

    def __init__(self, *layers: nn.Module, shortcut: bool = False) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.shortcut = shortcut

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.layers(maps) if self.shortcut else self.layers(maps)


def mobilefacenet(dim: int, side: int, dropout: float, width: int, depths: tuple[int, ...]) -> nn.Module:
    """`depths` counts the residual bottlenecks at each of four sizes; a first of 0 is one grouped layer."""
    wide = 2 * width
    body = nn.Sequential(
        _unit(3, width, 3, stride=2, padding=1),
        _stage(width, 128, depths[0]) if depths[0] else _unit(width, width, 3, padding=1, groups=64),
        _bottleneck(width, 128, width, stride=2),
        _stage(width, 128, depths[1]),
        _bottleneck(width, 256, wide, stride=2),
        _stage(wide, 256, depths[2]),
        _bottleneck(wide, 512, wide, stride=2),
        _stage(wide, 256, depths[3]),
    )
    features = Chain(
        _unit(512, 512, math.ceil(side / 16), groups=512, linear=True),
        nn.Sequential(nn.Flatten(), nn.Dropout(dropout)),  # one slot, so that the next keys keep their number
        nn.Linear(512, dim, bias=False),
        nn.BatchNorm1d(dim),
    )
    network = nn.Sequential(OrderedDict(layers=body, conv_sep=_unit(wide, 512, 1), features=features))
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return network


def _stage(width: int, inner: int, depth: int) -> Chain:
    return Chain(*(_bottleneck(width, inner, width, stride=1) for _ in range(depth)))


def _bottleneck(inputs: int, inner: int, outputs: int, stride: int) -> Chain:
    return Chain(
        _unit(inputs, inner, 1),
        _unit(inner, inner, 3, stride=stride, padding=1, groups=inner),
        _unit(inner, outputs, 1, linear=True),
        shortcut=stride == 1,
    )


def _unit(
    inputs: int,
    outputs: int,
    kernel: int,
    *,
    stride: int = 1,
    padding: int = 0,
    groups: int = 1,
    linear: bool = False,
) -> Chain:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups, bias=False)
    return Chain(conv, nn.BatchNorm2d(outputs), nn.Identity() if linear else nn.PReLU(outputs))
