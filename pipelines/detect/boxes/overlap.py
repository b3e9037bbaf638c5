"""The overlap of boxes in whole pixels, as benchmarks and non-maximum suppression measure it."""

import numpy as np


def pixel_iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the IoU as [boxes, others], counting both end pixels of every side as WIDER FACE does."""
    left, top, right, bottom = boxes.astype(float).T[:, :, None]
    other_left, other_top, other_right, other_bottom = others.astype(float).T
    across = np.minimum(right, other_right) - np.maximum(left, other_left) + 1
    down = np.minimum(bottom, other_bottom) - np.maximum(top, other_top) + 1
    shared = np.maximum(across, 0) * np.maximum(down, 0)
    areas = (right - left + 1) * (bottom - top + 1)
    other_areas = (other_right - other_left + 1) * (other_bottom - other_top + 1)
    return shared / np.maximum(areas + other_areas - shared, 1e-12)
