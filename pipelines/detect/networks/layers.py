"""What the detectors' networks have in common."""

import torch
from torch import Tensor

from .architecture import MEAN, STD

LARGEST_LOG_SIZE = 5.0  # of a box over its anchor, so that an untrained network gives finite boxes


def network_input(pixels: Tensor) -> Tensor:
    """Turn uint8 NHWC RGB into scaled NCHW.

    In memory the channels stay last, where convolutions are faster.
    """
    return pixels.permute(0, 3, 1, 2).float().sub_(MEAN).div_(STD)


def by_anchor(maps: Tensor, numbers: int) -> Tensor:
    """Reshape a head's output to [images, anchors, numbers], with cells running row by row."""
    return maps.permute(0, 2, 3, 1).reshape(maps.shape[0], -1, numbers)


def cell_corners(height: int, width: int, stride: int, device: torch.device) -> Tensor:
    """Return the x and y of every cell's top left corner, row by row."""
    rows, columns = (torch.arange(0, side, stride, device=device) for side in (height, width))
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).reshape(-1, 2).float()


def corners(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
