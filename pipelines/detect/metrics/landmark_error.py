"""The normalised mean error (NME) of five landmarks."""

from dataclasses import dataclass

import numpy as np

FAILURE = 0.1


@dataclass(frozen=True)
class LandmarkError:
    """The error of found landmarks over the true inter-ocular distance."""

    faces: int
    missed: int
    unlabelled: int
    mean: float
    median: float
    failures: float
    """The share of the found faces with an error above 0.1."""
    mean_by_box: float | None
    """Normalised by the square root of the true box's area, which also suits profiles. It needs boxes."""


def landmark_error(
    found: np.ndarray, true: np.ndarray, boxes: np.ndarray | None = None
) -> LandmarkError | None:
    """Compare found landmarks with the true ones, or return None if no labelled face was found.

    Points are [faces, 5, 2]: NaN in `found` for a face that was missed, and in `true` for no label.
    """
    between_eyes = np.linalg.norm(true[:, 0] - true[:, 1], axis=1)
    labelled = np.isfinite(true).all((1, 2)) & (between_eyes > 0)
    scored = labelled & np.isfinite(found).all((1, 2))
    counts = int(scored.sum()), int((labelled & ~scored).sum()), int((~labelled).sum())
    if not scored.any():
        return None
    distances = np.linalg.norm(found[scored] - true[scored], axis=2).mean(1)
    errors, by_box = distances / between_eyes[scored], None
    if boxes is not None:
        by_box = float((distances / np.sqrt((boxes[scored, 2:] - boxes[scored, :2]).prod(1))).mean())
    return LandmarkError(
        *counts, float(errors.mean()), float(np.median(errors)), float((errors > FAILURE).mean()), by_box
    )
