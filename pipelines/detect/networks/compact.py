"""The default detector: a residual network and a feature pyramid, with one anchor per cell.

Its convolutions are dense. A CPU runs those near its peak throughput, and depthwise ones far below it.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...models.backbones.layers import unit
from ..boxes.losses import expected_distances
from .architecture import STRIDES
from .layers import LARGEST_LOG_SIZE, by_anchor, cell_corners, corners

WIDTHS = 48, 64, 96
FIRST_SCORE, FIRST_SIZE = 0.01, 3.0  # before training; the size is in strides


class ResidualUnit(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(unit(width, inner), unit(inner, width, relu=False))
        nn.init.constant_(self.branch.get_parameter("1.1.weight"), 0.3)

    def forward(self, features: Tensor) -> Tensor:
        return functional.relu(features + self.branch(features), inplace=True)


class Compact(nn.Module):
    """The default detector. Each anchor gives a score's logit, ten landmark offsets and a box, in strides.

    The box is its centre's offset and its log size or, with `bins`, DFL's distribution for each side.
    """

    def __init__(self, bins: int = 0) -> None:
        super().__init__()
        fine, middle, coarse = WIDTHS
        self.bins, self.numbers = bins, 11 + 4 * max(bins, 1)
        self.stages = nn.ModuleList(
            [
                nn.Sequential(unit(3, 32, 7, 4), unit(32, fine, stride=2), ResidualUnit(fine, 32)),
                nn.Sequential(
                    unit(fine, middle, stride=2), *(ResidualUnit(middle, middle) for _ in range(2))
                ),
                nn.Sequential(
                    unit(middle, coarse, stride=2), *(ResidualUnit(coarse, coarse) for _ in range(2))
                ),
            ]
        )
        self.narrow = nn.ModuleList([unit(middle, fine, 1), unit(coarse, middle, 1)])
        self.merge = nn.ModuleList(unit(width, width) for width in WIDTHS)
        self.heads = nn.ModuleList(self._head(width) for width in WIDTHS)

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(self.levels(images), 1).float()

    def levels(self, images: Tensor) -> list[Tensor]:
        """Return the output for each stride. The images' sides are multiples of the largest."""
        fine = self.stages[0](images)
        middle = self.stages[1](fine)
        coarse = self.stages[2](middle)
        middle = self.merge[1](middle + functional.interpolate(self.narrow[1](coarse), scale_factor=2.0))
        fine = self.merge[0](fine + functional.interpolate(self.narrow[0](middle), scale_factor=2.0))
        merged = fine, middle, self.merge[2](coarse)
        return [by_anchor(head(maps), self.numbers) for head, maps in zip(self.heads, merged, strict=True)]

    def parts(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split the outputs into score logits, the box's numbers and landmark offsets."""
        return outputs[..., 0], outputs[..., 11:], outputs[..., 1:11]

    def box_offsets(self, numbers: Tensor) -> Tensor:
        """Return the box's corners from its anchor's point, in strides."""
        if not self.bins:
            return corners(numbers[..., :2], numbers[..., 2:].clamp(max=LARGEST_LOG_SIZE).exp())
        distances = expected_distances(numbers.reshape(*numbers.shape[:-1], 4, self.bins))
        return torch.cat([-distances[..., :2], distances[..., 2:]], -1)

    def propose(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the score, box and landmarks of every anchor of every image, in the input's pixels."""
        logits, numbers, offsets = self.parts(self(images))
        points, strides = anchors(images.shape[2], images.shape[3], images.device)
        boxes = points.repeat(1, 2) + strides * self.box_offsets(numbers)
        landmarks = points.repeat(1, 5) + strides * offsets
        return logits.sigmoid(), boxes, landmarks.unflatten(-1, (5, 2))

    def _head(self, width: int) -> nn.Conv2d:
        head = nn.Conv2d(width, self.numbers, 1)
        nn.init.normal_(head.weight, std=0.01)
        assert head.bias is not None
        bias = head.bias.detach().zero_()
        bias[0] = math.log(FIRST_SCORE / (1 - FIRST_SCORE))
        if self.bins:
            bias[11:] = -0.5 * torch.arange(self.bins).repeat(4)  # a mean near half of FIRST_SIZE
        else:
            bias[13:] = math.log(FIRST_SIZE)
        return head


def anchors(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return points [anchors, 2], which as in insightface are cells' corners, and strides [anchors, 1]."""
    points = [cell_corners(height, width, stride, device) for stride in STRIDES]
    strides = [torch.full_like(each[:, :1], stride) for each, stride in zip(points, STRIDES, strict=True)]
    return torch.cat(points), torch.cat(strides)
