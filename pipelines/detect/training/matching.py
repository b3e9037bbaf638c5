"""A batch's ground truth, and its matches with anchors, from which the shared box loss is computed."""

from typing import NamedTuple

from torch import Tensor


class Targets(NamedTuple):
    """The faces of a batch, one per row, in the pixels of their crops."""

    image: Tensor
    boxes: Tensor
    landmarks: Tensor
    """[faces, 5, 2], NaN where unknown."""
    ignored: Tensor
    """A detection of such a face is neither rewarded nor penalised."""


class Matches(NamedTuple):
    """The anchors that were matched to faces, with one row for each."""

    boxes: Tensor
    true_boxes: Tensor
    encoded: Tensor
    """The box as the network states it, relative to its anchor: what L1, smooth L1 and DFL compare."""
    true_encoded: Tensor
    score_loss: Tensor
    """The classification loss over all anchors, as a scalar."""
    landmark_loss: Tensor


def mean(values: Tensor) -> Tensor:
    """Return the mean. For a batch with no face it is 0, and still part of the autograd graph."""
    return values.sum() / max(len(values), 1)
