"""Lists with a photo and its five landmarks in each row."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...runtime.errors import InputError
from ...runtime.rows import Table, bad_row, numbers, peek
from .image_lists import JUDGED_ROWS, PhotoRow, is_no_photo_row, photo_rows, split_at_photo
from .template import fit

# Where the points may start, by the count of numbers: a score, a label or a box can come with them.
LANDMARKS_FROM = {10: (0,), 11: (0, 1), 14: (0, 4), 15: (0, 4, 5)}
INTERLEAVED, PLANAR = np.arange(10).reshape(5, 2), np.arange(10).reshape(2, 5).T
LEAST_USUAL_FIT = 0.65


class Marked(NamedTuple):
    line: int
    path: str
    points: list[float]
    """The coordinates x1, y1 to x5, y5."""


def read_landmarks(file: Path) -> Iterator[Marked]:
    """Yield each row's points. Layouts differ only in their order, so the one that gives faces is taken."""
    first, rows = peek(photo_rows(file, Table.read(file, is_no_photo_row, split_at_photo)), JUDGED_ROWS)
    count = len(_numbers_after_path(first[0]))
    expected = "a photo's path and five landmarks: `path x1 y1 .. x5 y5`"
    if count not in LANDMARKS_FROM:
        raise bad_row(file, first[0].row, expected)
    table = np.array([values for values in map(_numbers_after_path, first) if len(values) == count])
    layouts = [start + order for start in LANDMARKS_FROM[count] for order in (INTERLEAVED, PLANAR)]
    fits = [np.median([*filter(None, map(fit, table[:, layout]))] or [1]) for layout in layouts]
    if max(fits) < LEAST_USUAL_FIT:
        raise InputError(
            f"{file}: its points do not form faces. Give `path x1 y1 .. x5 y5` with the eyes, the nose and "
            "the mouth's corners, the picture's left first."
        )
    layout = layouts[np.argmax(fits)].ravel().tolist()
    for each in rows:
        if len(values := _numbers_after_path(each)) != count:
            raise bad_row(file, each.row, f"{expected}, with {count} numbers as in line {first[0].row.line}")
        yield Marked(each.row.line, each.path, [values[at] for at in layout])


def lists_landmarks(file: Path) -> bool:
    """Whether a file's first path has five points beside it, unlike one in a detector's label file."""
    table = Table.read(file, is_no_photo_row, split_at_photo, comments=False)
    return len(_numbers_after_path(next(photo_rows(file, table)))) >= 10


def _numbers_after_path(photo: PhotoRow) -> list[float]:
    return numbers(photo.row.cells[photo.path_at + 1 :])
