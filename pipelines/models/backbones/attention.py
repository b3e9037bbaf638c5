"""Residual attention networks (Wang et al. 2017) for faces: Attention-56, and one of IR-SE blocks."""

import math
from collections import OrderedDict
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .block import Block
from .layers import conv, ir_branch, output_layers, unit

MakeBlock = Callable[..., Block]


class PreActBottleneck(Block):
    """A pre-activation bottleneck block, whose shortcut is a plain sum."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        inner = outputs // 4
        self.activate = nn.Sequential(*_activated(inputs))
        self.branch = nn.Sequential(
            conv(inputs, inner, 1), *_activated(inner),
            conv(inner, inner, 3, stride), *_activated(inner),
            conv(inner, outputs, 1),
        )  # fmt: skip
        self.project = conv(inputs, outputs, 1, stride) if stride > 1 or inputs != outputs else None

    def forward(self, maps: Tensor) -> Tensor:
        active = self.activate(maps)
        return self.branch(active) + (self.project(active) if self.project else maps)


class IRSEBlock(Block):
    """ArcFace's residual block with squeeze-and-excitation (Hu et al. 2018)."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.branch = ir_branch(inputs, outputs, stride)
        self.excite = nn.Sequential(
            nn.Linear(outputs, outputs // 16, bias=False), nn.ReLU(inplace=True),
            nn.Linear(outputs // 16, outputs, bias=False), nn.Sigmoid(),
        )  # fmt: skip
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1 or inputs != outputs:
            self.shortcut = unit(inputs, outputs, 1, stride, relu=False)

    def forward(self, maps: Tensor) -> Tensor:
        branch = self.branch(maps)
        return branch * self.excite(branch.mean(dim=(2, 3)))[:, :, None, None] + self.shortcut(maps)


class Hourglass(nn.Module):
    """Downsamples `depth` times and upsamples again, with a skip connection at each size between."""

    def __init__(self, block: MakeBlock, width: int, depth: int) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.MaxPool2d(3, 2, padding=1), block(width, width))
        self.inner = Hourglass(block, width, depth - 1) if depth > 1 else None
        self.side = block(width, width) if depth > 1 else None
        self.up = block(width, width)

    def forward(self, maps: Tensor) -> Tensor:
        half = self.down(maps)
        if self.inner and self.side:
            half = self.inner(half) + half + self.side(half)
        half = self.up(half)
        # On a GPU, autocast would widen this to float32, and every later sum with it.
        with torch.autocast("cuda", enabled=False):
            return F.interpolate(half, maps.shape[2:], mode="bilinear", align_corners=True)


class AttentionModule(nn.Module):
    """A trunk branch, amplified by a soft mask branch that sees the feature maps at lower resolutions."""

    def __init__(self, block: MakeBlock, width: int, depth: int) -> None:
        super().__init__()
        self.first = block(width, width)
        self.trunk = nn.Sequential(block(width, width), block(width, width))
        self.hourglass = Hourglass(block, width, depth)
        self.gate = nn.Sequential(
            *_activated(width), conv(width, width, 1),
            *_activated(width), conv(width, width, 1), nn.Sigmoid(),
        )  # fmt: skip
        self.last = block(width, width)

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.first(maps)
        trunk = self.trunk(maps)
        return self.last((1 + self.gate(self.hourglass(maps) + trunk)) * trunk)


def attention56(dim: int, side: int, dropout: float) -> nn.Module:
    stem = nn.Sequential(*unit(3, 64, 7, stride=2), PreActBottleneck(64, 256))
    body = _body(stem, PreActBottleneck, 256, (1, 1, 1), nn.Identity())
    return nn.Sequential(body | output_layers(2048, math.ceil(side / 16), dim, dropout, bias=False))


def attention_irse(dim: int, side: int, dropout: float) -> nn.Module:
    """Build the paper's Attention-IRSE.

    The paper gives only the kind of block and the counts of modules. The rest follows IResNet.
    """
    stem = nn.Sequential(conv(3, 64, 3), nn.BatchNorm2d(64), nn.PReLU(64), IRSEBlock(64, 64, stride=2))
    body = _body(stem, IRSEBlock, 64, (3, 6, 2), nn.BatchNorm2d(512))
    return nn.Sequential(body | output_layers(512, math.ceil(side / 16), dim, dropout, bias=False))


def _body(
    stem: nn.Module, block: MakeBlock, width: int, modules: tuple[int, ...], norm: nn.Module
) -> OrderedDict[str, nn.Module]:
    """Return the layers up to the last feature map.

    Each stage is its attention modules, then a block that halves the side and doubles the width.
    """
    layers = OrderedDict(stem=stem)
    for stage, count in enumerate(modules, start=1):
        attending = (AttentionModule(block, width, depth=4 - stage) for _ in range(count))
        layers[f"stage{stage}"] = nn.Sequential(*attending, block(width, 2 * width, stride=2))
        width *= 2
    layers["tail"] = nn.Sequential(block(width, width), block(width, width), norm)
    return layers


def _activated(width: int) -> tuple[nn.Module, nn.Module]:
    return nn.BatchNorm2d(width), nn.ReLU(inplace=True)
