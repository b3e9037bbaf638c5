"""Lists with a photo in each row: with its person, or with its five landmarks."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..runtime.errors import InputError
from ..runtime.rows import Row, bad_row, read_rows, split_around
from .images import PHOTO_SUFFIXES

TITLE_ROWS = 5
LARGEST_NUMBER = 1e9
split_at_photo = split_around(PHOTO_SUFFIXES)


class Listed(NamedTuple):
    line: int
    path: str
    person: str


class Marked(NamedTuple):
    line: int
    path: str
    points: list[float]
    """x1, y1 to x5, y5."""


def read_people(file: Path) -> Iterator[Listed]:
    """`path person` in either order, or one of the two dialects of .lst."""
    for row, before, path, after in _photo_rows(file):
        match before, after:
            case ([], [person]) | ([person], []) | ([_, person], []):
                pass
            case [first], [person, *rest] if first.isdecimal() and len(rest) in (0, 4, 14):
                pass
            case _:
                raise bad_row(
                    file,
                    row,
                    "a photo's path and its person. Quote a name with spaces, or separate with tabs",
                )
        yield Listed(row.line, path, person)


def read_landmarks(file: Path) -> Iterator[Marked]:
    """`path x1 y1 .. x5 y5`, with IJB's score or not; or all x, then all y, as in MTFL and .lst files."""
    for row, before, path, after in _photo_rows(file):
        values = numbers([word for cell in after for word in cell.split()])
        match len(before), len(values):
            case (0, 10 | 11) | (1, 10):
                points = values[:10]
            case (0, 14) | (1, 15):
                planar = values[-10:] if before else values[:10]
                points = [value for pair in zip(planar[:5], planar[5:], strict=True) for value in pair]
            case _:
                raise bad_row(file, row, "a photo's path and five landmarks: `path x1 y1 .. x5 y5`")
        yield Marked(row.line, path, points)


def numbers(cells: list[str]) -> list[float]:
    """None at all, unless every cell is one. A cell that is still whole can have a decimal comma."""
    try:
        values = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return []
    return values if all(abs(value) < LARGEST_NUMBER for value in values) else []


def _photo_rows(file: Path) -> Iterator[tuple[Row, list[str], str, list[str]]]:
    """Each row, with the cells before its path, the path, and the cells after it."""
    started = False
    for index, row in enumerate(read_rows(file, split=split_at_photo)):
        at = next((at for at, cell in enumerate(row.cells) if cell.lower().endswith(PHOTO_SUFFIXES)), None)
        if at is not None:
            started = True
            yield row, row.cells[:at], row.cells[at].replace("\\", "/"), row.cells[at + 1 :]
        elif (started or index >= TITLE_ROWS or "/" in row.cells[0]) and not row.cells[0].startswith("#"):
            raise bad_row(file, row, "a photo's path, with its ending such as .jpg")
    if not started:
        raise InputError(f"{file}: names no photo. Give a list with a path, such as a/1.jpg, in each row.")
