"""Box regression losses. Each predicted or ground-truth box is a row of continuous x1, y1, x2, y2.

Pass them in pixels or strides: on coordinates scaled to [0, 1], EPSILON would bias small faces.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

EPSILON = 1e-7


class Overlap(NamedTuple):
    """How well each pair of boxes agrees. For all but `alpha`, the loss is 1 minus the measure."""

    iou: Tensor
    giou: Tensor
    diou: Tensor
    ciou: Tensor
    eiou: Tensor
    alpha: Tensor
    """CIoU's weight on the aspect ratio. No gradient flows through it."""


def overlap(predicted: Tensor, true: Tensor) -> Overlap:
    predicted, true = _upcast(predicted), _upcast(true)
    size, true_size = _size(predicted), _size(true)
    shared, union = _intersection_and_union(predicted, true)
    hull = predicted[..., 2:].maximum(true[..., 2:]) - predicted[..., :2].minimum(true[..., :2])
    hull = hull.clamp(min=0)
    between_centres = (predicted[..., :2] + predicted[..., 2:] - true[..., :2] - true[..., 2:]) / 2

    iou = shared / (union + EPSILON)
    giou = iou - (_area(hull) - union) / (_area(hull) + EPSILON)
    diou = iou - between_centres.square().sum(-1) / (hull.square().sum(-1) + EPSILON)
    eiou = diou - ((size - true_size).square() / (hull.square() + EPSILON)).sum(-1)
    aspect_gap = (2 / math.pi * (_aspect_angle(true_size) - _aspect_angle(size))).square()
    alpha = (aspect_gap / (1 - iou + aspect_gap + EPSILON)).detach()
    return Overlap(iou, giou, diou, diou - alpha * aspect_gap, eiou, alpha)


def iou(boxes: Tensor, others: Tensor) -> Tensor:
    """Return the IoU alone, which is cheaper than `overlap`. The two arguments broadcast."""
    shared, union = _intersection_and_union(boxes, others)
    return shared / (union + EPSILON)


def distribution_focal_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Return the DFL of each box, from logits [..., 4, bins] and the true distances [..., 4] in bins."""
    distances = _upcast(distances).clamp(0, logits.shape[-1] - 1.01)
    shares = (1 - (distances[..., None] - _bins(logits)).abs()).clamp(min=0)  # the two nearest bins
    return -(shares * _upcast(logits).log_softmax(-1)).sum(-1).mean(-1)


def expected_distances(logits: Tensor) -> Tensor:
    """Decode DFL's distributions to their expected distances."""
    return (_upcast(logits).softmax(-1) * _bins(logits)).sum(-1)


def _bins(logits: Tensor) -> Tensor:
    return torch.arange(logits.shape[-1], device=logits.device, dtype=torch.float32)


def _upcast(values: Tensor) -> Tensor:
    """Cast to at least float32. Autocast lowers only matrix products, so the losses keep that type."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _size(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=0)


def _area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def _intersection_and_union(boxes: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    sides = boxes[..., 2:].minimum(others[..., 2:]) - boxes[..., :2].maximum(others[..., :2])
    shared = _area(sides.clamp(min=0))
    return shared, _area(_size(boxes)) + _area(_size(others)) - shared


def _aspect_angle(size: Tensor) -> Tensor:
    return torch.atan2(size[..., 0], size[..., 1] + EPSILON)
