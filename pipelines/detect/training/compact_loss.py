"""The compact detector's label assignment, score loss and landmark loss.

A face is assigned the nearby anchors that already predict it best, and more of them the better they do
(SimOTA, Ge et al. 2021). A score is trained towards its box's IoU (quality focal loss, Li et al. 2020).
"""

import torch
from torch import Tensor
from torch.nn import functional

from ..boxes.losses import iou
from ..networks.compact import STRIDES, Compact, anchors
from ..networks.layers import centres_and_sizes
from .matching import Matches, Targets, mean

FACE_SIZES = (0, 56), (24, 144), (72, 10_000)  # for each stride, as the square root of the area
MAX_ANCHORS = 6
IOU_COST = 3.0
MIN_LANDMARK_SIZE = 12  # smaller faces show no eyes or mouth


def match(network: Compact, outputs: Tensor, targets: Targets, side: int) -> Matches:
    points, strides = (each.repeat(len(outputs), 1) for each in anchors(side, side, outputs.device))
    logits, numbers, landmark_offsets = network.parts(outputs.flatten(0, 1))

    def boxes_of(anchor: Tensor) -> Tensor:
        return points[anchor].tile(2) + strides[anchor] * network.box_offsets(numbers[anchor])

    with torch.no_grad():
        near, allowed = _candidates(targets, side)
        overlaps = iou(boxes_of(near), targets.boxes[:, None]) * allowed
        face, slot = _assign_anchors(near, allowed & ~targets.ignored[:, None], overlaps, logits)
        anchor = near[face, slot]
        wanted, counts = torch.zeros_like(logits), torch.ones_like(logits)
        counts[near[targets.ignored[:, None] & (overlaps > 0.2)]] = 0
        wanted[anchor], counts[anchor] = overlaps[face, slot], 1

    entropy = functional.binary_cross_entropy_with_logits(logits, wanted, counts, reduction="none")
    score_loss = (entropy * (logits.sigmoid() - wanted).square()).sum() / max(len(anchor), len(outputs))

    true_boxes, point, stride = targets.boxes[face], points[anchor], strides[anchor]
    landmarks = point[:, None] + stride[:, None] * landmark_offsets[anchor].unflatten(1, (5, 2))
    encoded = _encoded(network, numbers[anchor], (true_boxes - point.tile(2)) / stride)
    landmark_loss = _landmark_loss(landmarks, targets.landmarks[face], _size(true_boxes))
    return Matches(boxes_of(anchor), true_boxes, *encoded, score_loss, landmark_loss)


def _size(boxes: Tensor) -> Tensor:
    return centres_and_sizes(boxes)[1].prod(-1).sqrt()


def _candidates(targets: Targets, side: int) -> tuple[Tensor, Tensor]:
    """Return each face's 3 x 3 anchors around its centre at every stride, and which are eligible."""
    centres, sizes = centres_and_sizes(targets.boxes)[0], _size(targets.boxes)[:, None]
    steps = torch.arange(-1, 2, device=centres.device)
    first = targets.image[:, None] * sum((side // stride) ** 2 for stride in STRIDES)
    near, allowed = [], []
    for stride, (least, most) in zip(STRIDES, FACE_SIZES, strict=True):
        count = side // stride
        cells = (centres / stride).round().long()[:, None] + torch.cartesian_prod(steps, steps)
        inside = cells.clamp(0, count - 1)
        near.append(first + inside[..., 1] * count + inside[..., 0])
        allowed.append((cells == inside).all(-1) & (sizes >= least) & (sizes < most))
        first = first + count**2
    return torch.cat(near, 1), torch.cat(allowed, 1)


def _assign_anchors(near: Tensor, allowed: Tensor, overlaps: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows and columns of the chosen candidates. An anchor goes to the face it overlaps most."""
    cost = -functional.logsigmoid(logits[near]) - IOU_COST * (overlaps + 1e-4).log()
    rank = cost.masked_fill(~allowed, torch.inf).argsort(dim=1, stable=True).argsort(1)
    dynamic_k = overlaps.topk(MAX_ANCHORS).values.sum(1, keepdim=True).round().clamp(min=1)
    face, slot = (allowed & (rank < dynamic_k)).nonzero().T

    best_first = overlaps[face, slot].argsort(descending=True, stable=True)
    face, slot = face[best_first], slot[best_first]
    anchor, place = near[face, slot], torch.arange(len(face), device=face.device)
    first = torch.full_like(logits, len(face), dtype=torch.long).scatter_reduce(0, anchor, place, "amin")
    wins = first[anchor] == place
    return face[wins], slot[wins]


def _encoded(network: Compact, numbers: Tensor, true_offsets: Tensor) -> tuple[Tensor, Tensor]:
    if network.bins:
        return numbers.unflatten(1, (4, network.bins)), true_offsets * true_offsets.new_tensor([-1, -1, 1, 1])
    centres, sizes = centres_and_sizes(true_offsets)
    return numbers, torch.cat([centres, sizes.log()], 1)


def _landmark_loss(landmarks: Tensor, true: Tensor, sizes: Tensor) -> Tensor:
    known = true.isfinite().flatten(1).all(1) & (sizes >= MIN_LANDMARK_SIZE)
    return mean((landmarks[known] - true[known]).norm(dim=-1).mean(1) / sizes[known])
