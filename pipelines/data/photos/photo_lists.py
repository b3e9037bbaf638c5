"""Lists with a photo in each row: with its person, or with its five landmarks."""

import itertools
import logging
import os
import re
import string
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...runtime.errors import InputError
from ...runtime.rows import (
    COMMENT,
    NO_VALUE,
    SEPARATORS,
    TITLE_ROWS,
    Row,
    bad_row,
    composed,
    read_rows,
    split_around,
)
from .images import PHOTO_SUFFIXES, is_photo_name
from .template import fit

log = logging.getLogger(__name__)

LARGEST_NUMBER = 1e9
PERSON_TITLES = "person", "identity", "label", "class", "subject", "name", "id"
SHORTENED = re.compile(r"\d[.,]?(\d*)E\+(\d{1,3})")
THOUSANDS = re.compile(r"[1-9],\d{3}")
# Where the points may start, by the count of numbers: a score, a label or a box can come with them.
LANDMARKS_FROM = {10: (0,), 11: (0, 1), 14: (0, 4), 15: (0, 4, 5)}
INTERLEAVED, PLANAR = np.arange(10).reshape(5, 2), np.arange(10).reshape(2, 5).T
JUDGED_ROWS, LEAST_USUAL_FIT = 200, 0.65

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


class _PhotoRow(NamedTuple):
    row: Row
    path_at: int
    titles: list[str]
    """The last row above the list."""

    @property
    def path(self) -> str:
        return self.row.cells[self.path_at].replace("\\", "/")

    @property
    def values(self) -> list[float]:
        return numbers([word for cell in self.row.cells[self.path_at + 1 :] for word in cell.split()])


def read_people(file: Path) -> Iterator[Listed]:
    """The first row tells which cell is the person, and all others must be like it. No person is ""."""
    first, rows = _peek(_photo_rows(file), 1)
    person_at, size = _person_column(file, first[0]), len(first[0].row.cells)
    # In insightface's .lst, only some rows have a box and landmarks.
    sizes = (3, 7, 17) if (first[0].path_at, person_at) == (1, 2) and size in (3, 7, 17) else (size,)
    for each in rows:
        if each.path_at != first[0].path_at or len(each.row.cells) not in sizes:
            raise bad_row(
                file, each.row, f"the same cells as in line {first[0].row.line}, none of them empty"
            )
        person = composed(each.row.cells[person_at])
        if (number := SHORTENED.fullmatch(person)) and len(number[1]) < int(number[2]):
            raise InputError(
                f"{file}, line {each.row.line}: a spreadsheet has rounded the person's number to {person}, "
                "which can merge people. Save the list again from its source, with that column as text."
            )
        yield Listed(each.row.line, each.path, "" if person == "-1" or NO_VALUE.fullmatch(person) else person)


def warn_of_case(file: Path, name: str, other: str) -> None:
    """They stay apart, since generated names can differ in nothing else."""
    log.warning("%s: %r and %r count as two people. If they are one, spell them alike.", file, name, other)


def read_landmarks(file: Path) -> Iterator[Marked]:
    """The layouts differ only in the order of their numbers, so the one that gives faces is taken."""
    first, rows = _peek(_photo_rows(file), JUDGED_ROWS)
    count = len(first[0].values)
    expected = "a photo's path and five landmarks: `path x1 y1 .. x5 y5`"
    if count not in LANDMARKS_FROM:
        raise bad_row(file, first[0].row, expected)
    table = np.array([each.values for each in first if len(each.values) == count])
    layouts = [start + order for start in LANDMARKS_FROM[count] for order in (INTERLEAVED, PLANAR)]
    fits = [np.median([*filter(None, map(fit, table[:, layout]))] or [1]) for layout in layouts]
    if max(fits) < LEAST_USUAL_FIT:
        raise InputError(
            f"{file}: its points do not form faces. Give `path x1 y1 .. x5 y5` with the eyes, the nose and "
            "the mouth's corners, the picture's left first."
        )
    layout = layouts[np.argmax(fits)].ravel().tolist()
    for each in rows:
        if len(values := each.values) != count:
            raise bad_row(file, each.row, f"{expected}, with {count} numbers as in line {first[0].row.line}")
        yield Marked(each.row.line, each.path, [values[at] for at in layout])


def read_paths(file: Path, folder: Path | None = None) -> Iterator[str]:
    """Whatever else a row holds. The paths start from `folder`, or else beside the list."""
    return (each.path for each in _bare_or_not(file, folder))


def lists_people(file: Path, folder: Path | None = None) -> bool:
    """Whether a file's first path has anything beside it."""
    return len(next(_bare_or_not(file, folder)).row.cells) > 1


def split_keeping_spaces(line: str) -> list[str]:
    """For lists that may have nothing but a path, which can hold spaces."""
    text = line.strip().strip(SEPARATORS + " ")
    alone = is_photo_name(text) and not _has_separator(text)
    return [text] if alone else split_at_photo(line)


def _bare_or_not(file: Path, folder: Path | None) -> Iterator[_PhotoRow]:
    """`King, Ada/1.jpg` is one path if its file exists, or if an early row has a path alone.

    Otherwise it is a person and a path. The file is read once, since it can be a pipe.
    """
    lines = read_rows(file, lambda line: [line.strip()] * bool(line.strip(SEPARATORS + string.whitespace)))
    first = list(itertools.islice(lines, JUDGED_ROWS))
    texts = [row.cells[0].rstrip(SEPARATORS + " ") for row in first if not COMMENT.match(row.cells[0])]
    bare = any(
        not _has_separator(text) or os.path.isfile((folder or file.parent) / text.replace("\\", "/"))  # noqa: PTH113
        for text in texts
        if is_photo_name(text)
    )

    def split(line: str) -> list[str]:
        text = line.strip(SEPARATORS + " ")
        return [text] if bare and is_photo_name(text) and "\t" not in text else split_keeping_spaces(line)

    rows = (Row(row.line, split(row.cells[0])) for row in itertools.chain(first, lines))
    return _with_photos(file, (row for row in rows if row.cells))


def _has_separator(text: str) -> bool:
    return any(mark in text for mark in SEPARATORS)


def lists_landmarks(file: Path) -> bool:
    """Whether a file's first path has five points beside it, unlike one in a detector's label file."""
    return len(next(_photo_rows(file, strict=False)).values) >= 10


def numbers(cells: list[str]) -> list[float]:
    """None at all, unless every cell is one. A cell that is still whole can have a decimal comma."""
    commas = [cell for cell in cells if "," in cell]
    if commas and (all(map(THOUSANDS.fullmatch, commas)) or any("." in cell for cell in cells)):
        return []  # one of the marks may separate thousands
    try:
        values = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return []
    return values if all(abs(value) < LARGEST_NUMBER for value in values) else []


def _person_column(file: Path, first: _PhotoRow) -> int:
    cells, titles = first.row.cells, [title.lower() for title in first.titles]
    if len(titles) + 1 == len(cells) and cells[0].isdecimal():  # pandas gives its index no title
        titles.insert(0, "")
    if len(titles) == len(cells) > 2:
        named = [titles.index(title) for title in PERSON_TITLES if title in titles]
        if columns := [at for at in named if at != first.path_at]:
            return columns[0]
    match first.path_at, len(cells):
        case 0 | 1 as path_at, 2:
            return 1 - path_at
        case 2, 3 if numbers(cells[:2]):  # im2rec's .lst
            return 1
        case 1, 3 | 7 | 17 if cells[0].isdecimal():  # insightface's
            return 2
    raise bad_row(
        file,
        first.row,
        "a path and its person. Quote a name with spaces; among more columns, title one `person`",
    )


def _peek(rows: Iterator[_PhotoRow], count: int) -> tuple[list[_PhotoRow], Iterator[_PhotoRow]]:
    first = list(itertools.islice(rows, count))
    return first, itertools.chain(first, rows)


def _photo_rows(file: Path, strict: bool = True) -> Iterator[_PhotoRow]:
    return _with_photos(file, read_rows(file, split_at_photo), strict)


def _with_photos(file: Path, rows: Iterator[Row], strict: bool = True) -> Iterator[_PhotoRow]:
    started, titles = False, list[str]()
    for index, row in enumerate(rows):
        if strict and COMMENT.match(row.cells[0]):
            continue
        at = next((at for at, cell in enumerate(row.cells) if is_photo_name(cell)), None)
        if at is not None:
            started = True
            yield _PhotoRow(row, at, titles)
        elif started or index >= TITLE_ROWS or "/" in row.cells[0]:
            raise bad_row(file, row, "a photo's path, with its ending such as .jpg")
        else:
            titles = row.cells
    if not started:
        raise InputError(f"{file}: names no photo. Give a list with a path, such as a/1.jpg, in each row.")
