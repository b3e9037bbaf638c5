"""MobileFaceNet (Chen et al. 2018). Layer names and widths are arcface_torch's, so its weights load."""

import math
from collections import OrderedDict

from torch import Tensor, nn

from .block import Block
from .layers import ResizeMap, conv


class Bottleneck(Block):
    def __init__(self, inputs: int, inner: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            _unit(inputs, inner, 1),
            _unit(inner, inner, 3, stride, groups=inner),
            _chain(conv(inner, outputs, 1), nn.BatchNorm2d(outputs)),
        )
        self.shortcut = stride == 1

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.layers(maps) if self.shortcut else self.layers(maps)


def mobilefacenet(dim: int, side: int, dropout: float, width: int, depths: tuple[int, ...]) -> nn.Module:
    """Build a MobileFaceNet.

    `depths` counts each stage's bottlenecks. With 0, the first stage is one grouped convolution.
    """
    wide, last_side = 2 * width, math.ceil(side / 16)
    body = nn.Sequential(
        _unit(3, width, 3, stride=2),
        _stage(width, 128, depths[0]) if depths[0] else _unit(width, width, 3, groups=64),
        Bottleneck(width, 128, width, stride=2),
        _stage(width, 128, depths[1]),
        Bottleneck(width, 256, wide, stride=2),
        _stage(wide, 256, depths[2]),
        Bottleneck(wide, 512, wide, stride=2),
        _stage(wide, 256, depths[3]),
    )
    features = _chain(
        _chain(nn.Conv2d(512, 512, last_side, groups=512, bias=False), nn.BatchNorm2d(512)),
        nn.Sequential(nn.Flatten(), nn.Dropout(dropout)),  # one slot, so that the next keys keep their number
        nn.Linear(512, dim, bias=False),
        nn.BatchNorm1d(dim),
    )
    network = nn.Sequential(
        OrderedDict(layers=body, conv_sep=_unit(wide, 512, 1), resize=ResizeMap(last_side), features=features)
    )
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return network


def _stage(width: int, inner: int, depth: int) -> nn.Module:
    return _chain(*(Bottleneck(width, inner, width, stride=1) for _ in range(depth)))


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return _chain(conv(inputs, outputs, kernel, stride, groups), nn.BatchNorm2d(outputs), nn.PReLU(outputs))


def _chain(*layers: nn.Module) -> nn.Module:
    """Return layers in sequence under the name `layers`, which arcface_torch's state-dict keys require."""
    return nn.Sequential(OrderedDict(layers=nn.Sequential(*layers)))
