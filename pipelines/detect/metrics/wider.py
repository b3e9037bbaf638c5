"""WIDER FACE's ground truth: the boxes of each photo, and which of them count in each subset."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.io import loadmat

from ...runtime.errors import InputError

SUBSETS = "easy", "medium", "hard"


class Truth(NamedTuple):
    path: str
    boxes: np.ndarray
    """x1, y1, x2, y2."""
    counted: dict[str, np.ndarray]


def read_ground_truth(folder: Path) -> list[Truth]:
    """Read WIDER FACE's labels from the four .mat files of its evaluation tools."""
    events, names, boxes = _read(folder / "wider_face_val.mat", "event_list", "file_list", "face_bbx_list")
    subsets = {subset: _read(folder / f"wider_{subset}_val.mat", "gt_list")[0] for subset in SUBSETS}
    photos = []
    try:
        for event, title in enumerate(events):
            for index, (name,) in enumerate(names[event]):
                corner, size = np.hsplit(boxes[event][index, 0].reshape(-1, 4).astype(float), 2)
                numbers = np.arange(1, len(corner) + 1)
                counted = {key: np.isin(numbers, lists[event][index, 0]) for key, lists in subsets.items()}
                photos.append(Truth(f"{title[0]}/{name[0]}.jpg", np.hstack([corner, corner + size]), counted))
    except (IndexError, ValueError, TypeError) as error:
        raise InputError(
            f"{folder}: its .mat files do not match each other. Download all four again."
        ) from error
    return photos


def _read(file: Path, *keys: str) -> list[Any]:
    try:
        with file.open("rb") as opened:
            content = loadmat(opened, variable_names=keys)
        return [content[key][:, 0] for key in keys]
    except Exception as error:  # SciPy raises many kinds for a damaged file
        raise InputError(
            f"{file}: cannot be read as WIDER FACE's ground truth ({error}). "
            "Give the ground_truth folder of its evaluation tools, or a label file."
        ) from error
