"""What passes between a batch's faces, a detector's own loss, and the box loss that all detectors share."""

from typing import NamedTuple

from torch import Tensor


class Targets(NamedTuple):
    """The faces of a batch, a row each, in the pixels of their crops."""

    image: Tensor
    boxes: Tensor
    landmarks: Tensor
    """[faces, 5, 2], NaN where unknown."""
    ignored: Tensor
    """Finding such a face is neither rewarded nor punished."""


class Matches(NamedTuple):
    """A row for each anchor that has to find a face."""

    boxes: Tensor
    true_boxes: Tensor
    encoded: Tensor
    """The box as the network states it, relative to its anchor: what L1, smooth L1 and DFL compare."""
    true_encoded: Tensor
    score_loss: Tensor
    """One number, over all anchors."""
    landmark_loss: Tensor
    """One number."""


def mean(values: Tensor) -> Tensor:
    """0, and still part of the graph, for a batch with no face."""
    return values.sum() / max(len(values), 1)
