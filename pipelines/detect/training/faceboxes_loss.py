"""FaceBoxes' own matching and score loss: anchors are matched by IoU, with hard negative mining."""

import torch
from torch import Tensor
from torch.nn import functional

from ..boxes.losses import iou
from ..networks.faceboxes import CENTRE_UNIT, SIZE_UNIT, anchors, decode
from ..networks.layers import centres_and_sizes, corners
from .matching import Matches, Targets

POSITIVE_IOU, BEST_ANCHOR_IOU = 0.35, 0.2
NEGATIVES_PER_POSITIVE = 7


def match(outputs: Tensor, targets: Targets, side: int) -> Matches:
    centres, sides = anchors(side, side, outputs.device)
    owner = _matched_faces(corners(centres, sides), targets, len(outputs))
    taken = owner >= 0
    positive = taken.clone()
    positive[taken] = ~targets.ignored[owner[taken]]

    entropy = functional.cross_entropy(outputs[..., 4:].transpose(1, 2), positive.long(), reduction="none")
    rank = entropy.detach().masked_fill(taken, -1).argsort(1, descending=True).argsort(1)
    negative = ~taken & (rank < NEGATIVES_PER_POSITIVE * positive.sum(1, keepdim=True).clamp(min=1))
    score_loss = entropy[positive | negative].sum() / positive.sum().clamp(min=1)

    anchor = positive.nonzero()[:, 1]
    offsets, true_boxes = outputs[..., :4][positive], targets.boxes[owner[positive]]
    centres, sides, (true_centres, true_sizes) = centres[anchor], sides[anchor], centres_and_sizes(true_boxes)
    true = (true_centres - centres) / (CENTRE_UNIT * sides), (true_sizes / sides).log() / SIZE_UNIT
    boxes = decode(offsets, centres, sides)
    return Matches(boxes, true_boxes, offsets, torch.cat(true, 1), score_loss, outputs.new_zeros(()))


def _matched_faces(anchor_boxes: Tensor, targets: Targets, images: int) -> Tensor:
    """Return, for each image and anchor, the row of its face, or -1."""
    owner = torch.full((images, len(anchor_boxes)), -1, device=anchor_boxes.device)
    for image in targets.image.unique().tolist():
        rows = (targets.image == image).nonzero()[:, 0]
        overlaps = iou(targets.boxes[rows, None], anchor_boxes)
        best, anchor = overlaps.max(1)
        entitled = (best >= BEST_ANCHOR_IOU) & ~targets.ignored[rows]
        overlaps[entitled, anchor[entitled]] += 1
        best, face = overlaps.max(0)
        owner[image] = torch.where(best >= POSITIVE_IOU, rows[face], -1)
    return owner
