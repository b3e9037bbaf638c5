"""Label files in the layouts of WIDER FACE, RetinaFace and SCRFD."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.photos.image_lists import split_at_photo
from ..data.photos.images import SUFFIXES
from ..runtime.errors import InputError
from ..runtime.rows import Row, Table, bad_row, numbers, trimmed

NO_LANDMARKS = [math.nan] * 10
WIDER_INVALID = 7  # the column
# `path`, `# path` or `# path width height`
HEADING = re.compile(
    rf"(?P<mark>#\s*)?(?P<path>.+(?:{'|'.join(map(re.escape, SUFFIXES))}))(?P<size> \d+ \d+)?", re.IGNORECASE
)


class LabelledPhoto(NamedTuple):
    """A photo and its faces."""

    path: Path
    boxes: np.ndarray
    """[faces, 4] as x1, y1, x2, y2."""
    landmarks: np.ndarray
    """[faces, 5, 2], NaN where there are none."""
    ignored: np.ndarray
    """Faces that are marked invalid or have no area."""

    def counted(self, least_height: float) -> np.ndarray:
        """Return which faces are valid and at least so many pixels high."""
        return ~self.ignored & (self.boxes[:, 3] - self.boxes[:, 1] >= least_height)


def read_labels(file: Path, images: Path | None = None) -> list[LabelledPhoto]:
    """Read a label file of WIDER FACE, RetinaFace or SCRFD.

    Paths start from `images`, by default the folder of that name beside the file.
    """
    images = images or file.parent / "images"
    photos = [_photo(file, images, *block) for block in _blocks(file)]
    if not photos:
        raise InputError(
            f"{file}: names no photo. Give labels in the layout of WIDER FACE, RetinaFace or SCRFD."
        )
    return photos


def require_photos(paths: Sequence[Path], option: str) -> None:
    if missing := [path for path in paths if not os.path.isfile(path)]:  # noqa: PTH113 (Path's can raise)
        raise InputError(
            f"{missing[0]}: no such file, and {len(missing):,} of the {len(paths):,} labelled photos are "
            f"missing. Set {option} to the folder that the labels' paths start from."
        )


def _split(line: str) -> list[str]:
    """Split a line into cells. A path that stands alone stays whole, whatever it holds."""
    whole = trimmed(line)
    is_path = whole.lower().endswith(SUFFIXES) and "\t" not in whole and whole[:2] not in ("#,", "#;")
    return [whole] if is_path else split_at_photo(line)


def _blocks(file: Path) -> Iterator[tuple[Row, re.Match[str], list[Row]]]:
    """Yield each photo's heading, with the rows below it."""
    block: tuple[Row, re.Match[str], list[Row]] | None = None
    table = Table.read(file, lambda row: not (_heading(row) or numbers(row.cells)), _split, comments=False)
    for row in table.rows:
        if heading := _heading(row):
            if block:
                yield block
            block = row, heading, []
        elif block:
            block[2].append(row)
        else:
            raise bad_row(file, row, "a photo's path above its faces")
    if block:
        yield block


def _heading(row: Row) -> re.Match[str] | None:
    return None if numbers(row.cells) else HEADING.fullmatch(" ".join(row.cells))


def _photo(file: Path, images: Path, top: Row, heading: re.Match[str], rows: list[Row]) -> LabelledPhoto:
    if heading["size"]:
        faces = [_scrfd(file, row) for row in rows]
    elif heading["mark"]:
        faces = [_retinaface(file, row) for row in rows]
    else:
        faces = [_wider(file, row) for row in _checked_by_count(file, top, rows)]
    table = np.array(faces, np.float32).reshape(-1, 15)
    boxes, landmarks = table[:, :4], table[:, 4:14].reshape(-1, 5, 2)
    ignored = (table[:, 14] > 0) | (boxes[:, 2:] <= boxes[:, :2]).any(1)
    return LabelledPhoto(images / heading["path"].replace("\\", "/"), boxes, landmarks, ignored)


def _checked_by_count(file: Path, top: Row, rows: list[Row]) -> list[Row]:
    count = numbers(rows[0].cells) if rows else []
    if len(count) != 1:
        raise bad_row(
            file, rows[0] if rows else top, "a photo's path and, on the next line, its count of faces"
        )
    faces = rows[1:]
    if count == [0] and len(faces) == 1 and numbers(faces[0].cells) and not any(numbers(faces[0].cells)):
        return []  # WIDER FACE puts a row of zeros under a count of 0
    if count != [len(faces)]:
        raise InputError(
            f"{file}, line {rows[0].line}: announces {count[0]:g} faces, and {len(faces)} rows follow. "
            "Restore the file or correct the count."
        )
    return faces


def _wider(file: Path, row: Row) -> list[float]:
    values = numbers(row.cells)
    if len(values) not in (4, 10):
        raise bad_row(file, row, "`x y w h`, alone or with WIDER FACE's six attributes")
    return [*_from_size(values), *NO_LANDMARKS, len(values) == 10 and values[WIDER_INVALID]]


def _retinaface(file: Path, row: Row) -> list[float]:
    values = numbers(row.cells)
    if len(values) not in (4, 19, 20):
        raise bad_row(file, row, "`x y w h`, alone or with five times `x y flag` and one more number")
    return [*_from_size(values), *_landmarks(file, row, values[4:19]), False]


def _scrfd(file: Path, row: Row) -> list[float]:
    values = numbers(row.cells)
    if len(values) not in (4, 5, 19):
        raise bad_row(file, row, "`x1 y1 x2 y2`, alone, with an ignore flag, or with five times `x y flag`")
    if len(values) == 5:
        return [*values[:4], *NO_LANDMARKS, values[4]]
    return [*values[:4], *_landmarks(file, row, values[4:]), False]


def _from_size(values: list[float]) -> list[float]:
    x, y, width, height = values[:4]
    return [x, y, x + width, y + height]


def _landmarks(file: Path, row: Row, triples: list[float]) -> list[float]:
    if not set(triples[2::3]) <= {-1, 0, 1, 2}:  # a lost cell would shift the points
        raise bad_row(
            file, row, "a flag of 0, 1 or -1 after each landmark's x and y. Check for an empty cell"
        )
    if not triples or min(triples[2::3]) < 0:
        return NO_LANDMARKS
    return [value for at, value in enumerate(triples) if at % 3 < 2]
