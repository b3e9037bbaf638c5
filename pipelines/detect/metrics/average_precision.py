"""Average precision by the WIDER FACE protocol."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..boxes.overlap import pixel_iou

THRESHOLDS = 1 - np.arange(1, 1001) / 1000
MATCH_IOU = 0.5


class Scored(NamedTuple):
    """One photo's found and true boxes, as x1, y1, x2, y2."""

    boxes: np.ndarray
    scores: np.ndarray
    true_boxes: np.ndarray
    counted: np.ndarray
    """Which ground-truth boxes count. A detection of any other is neither a true nor a false positive."""


class Curve(NamedTuple):
    precision: np.ndarray
    recall: np.ndarray

    @property
    def average_precision(self) -> float:
        envelope = np.maximum.accumulate(self.precision[::-1])[::-1]
        return float(np.diff(self.recall, prepend=0) @ envelope)


def precision_and_recall(photos: Sequence[Scored]) -> Curve:
    """Return precision and recall at each of THRESHOLDS, on scores rescaled to span 0 to 1."""
    proposals, finds = (np.concatenate(part) for part in zip(*map(_match, photos), strict=True))
    scores = np.concatenate([photo.scores for photo in photos]).astype(float)
    low, span = (scores.min(), np.ptp(scores)) if len(scores) else (0, 0)

    def reaching(values: np.ndarray) -> np.ndarray:
        rescaled = np.sort((values - low) / span) if span else np.ones(len(values))
        return len(values) - rescaled.searchsorted(THRESHOLDS)

    found, faces = reaching(finds), sum(int(photo.counted.sum()) for photo in photos)
    return Curve(found / np.maximum(reaching(proposals), 1), found / max(faces, 1))


def _match(photo: Scored) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores of the proposals, and the best score on each counted face that was found."""
    scores = photo.scores.astype(float)
    if not len(photo.true_boxes):
        return scores, scores[:0]
    overlaps = pixel_iou(photo.boxes, photo.true_boxes)
    face, hit = overlaps.argmax(1), overlaps.max(1) >= MATCH_IOU
    best = np.full(len(photo.true_boxes), -np.inf)
    np.maximum.at(best, face[hit], scores[hit])
    return scores[~hit | photo.counted[face]], best[photo.counted & (best > -np.inf)]
