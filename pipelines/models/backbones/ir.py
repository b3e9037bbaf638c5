"""The IR networks of AdaFace (Kim et al. 2022) and CVLface. Their weights load, by their own layer names.

They differ from IResNet in the first stage's shortcut, the last BatchNorm and the initialisation.
"""

import math
from collections import OrderedDict

from torch import Tensor, nn

from .block import Block
from .iresnet import WIDTHS
from .layers import conv, flatten, ir_branch


class IRBlock(Block):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.shortcut_layer: nn.Module = nn.MaxPool2d(1, stride) if stride > 1 else nn.Identity()
        if inputs != width:
            self.shortcut_layer = nn.Sequential(_conv(inputs, width, 1, stride), nn.BatchNorm2d(width))
        self.res_layer = ir_branch(inputs, width, stride, _conv)

    def forward(self, maps: Tensor) -> Tensor:
        return self.res_layer(maps) + self.shortcut_layer(maps)


def ir(dim: int, side: int, dropout: float, depths: tuple[int, ...]) -> nn.Module:
    inputs, body, last_side = WIDTHS[0], nn.Sequential(), math.ceil(side / 16)
    stem = nn.Sequential(_conv(3, inputs, 3), nn.BatchNorm2d(inputs), nn.PReLU(inputs))
    for width, depth in zip(WIDTHS, depths, strict=True):
        body.extend([IRBlock(inputs, width, 2), *(IRBlock(width, width, 1) for _ in range(depth - 1))])
        inputs = width
    linear = nn.Linear(inputs * last_side**2, dim)
    nn.init.kaiming_normal_(linear.weight, mode="fan_out")
    nn.init.zeros_(linear.bias)
    output = nn.Sequential(
        nn.BatchNorm2d(inputs),
        nn.Dropout(dropout),
        flatten(last_side),
        linear,
        nn.BatchNorm1d(dim, affine=False),
    )
    return nn.Sequential(OrderedDict(input_layer=stem, body=body, output_layer=output))


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    layer = conv(inputs, outputs, kernel, stride)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return layer
