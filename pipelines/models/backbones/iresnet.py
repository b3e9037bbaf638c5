"""ArcFace's IResNet (Deng et al. 2019). The layer names are arcface_torch's, so its weights load."""

import math
from collections import OrderedDict

from torch import Tensor, nn

from .block import Block
from .layers import conv, ir_branch, output_layers

WIDTHS = (64, 128, 256, 512)


class Residual(Block):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        branch = ir_branch(inputs, width, stride, _conv)
        self.bn1, self.conv1, self.bn2, self.prelu, self.conv2, self.bn3 = branch
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(_conv(inputs, width, 1, stride), nn.BatchNorm2d(width))

    def forward(self, maps: Tensor) -> Tensor:
        hidden = self.prelu(self.bn2(self.conv1(self.bn1(maps))))
        return self.bn3(self.conv2(hidden)) + self.downsample(maps)


def iresnet(dim: int, side: int, dropout: float, depths: tuple[int, ...]) -> nn.Module:
    """Build ArcFace's improved ResNet.

    Four stages of `depths` blocks, each halving the side, then a linear layer over the whole map.
    """
    inputs, last_side = WIDTHS[0], math.ceil(side / 16)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=_conv(3, inputs, 3), bn1=nn.BatchNorm2d(inputs), prelu=nn.PReLU(inputs)
    )
    for stage, (width, depth) in enumerate(zip(WIDTHS, depths, strict=True), start=1):
        first = Residual(inputs, width, stride=2)
        layers[f"layer{stage}"] = nn.Sequential(first, *(Residual(width, width, 1) for _ in range(depth - 1)))
        inputs = width
    layers.update(bn2=nn.BatchNorm2d(inputs), **output_layers(inputs, last_side, dim, dropout, bias=True))
    network = nn.Sequential(layers)
    network.get_parameter("features.weight").requires_grad_(False)  # the published recipe holds it at 1
    return network


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    layer = conv(inputs, outputs, kernel, stride)
    # Before BatchNorm, a weight's scale sets its effective learning rate. Published recipes assume this one.
    nn.init.normal_(layer.weight, std=0.1)
    return layer
