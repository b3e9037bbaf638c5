"""The one reader of text tables, as editors and spreadsheets save them. It reads a line at a time."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from .errors import InputError, explained_read

T = TypeVar("T")

SEPARATORS = "\t;,"
WHOLE_NUMBER = re.compile(r"^(?![1-9]\d{0,2}\.000$)(\d+)\.0+$")  # but 1.000 may be a thousand
THOUSANDS = re.compile(r"[1-9],\d{3}")
COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])(\s|$|[^/.]*$)")  # but not #REF!, or a folder such as #1/
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the second stand for bytes that did not decode
MAX_TITLE_ROWS, MAX_LINE, LARGEST_NUMBER = 5, 1 << 16, 1e9
SAVE_AS_TEXT = 'Save it as UTF-8, from a spreadsheet as "CSV UTF-8".'
NO_VALUE = re.compile(r"#N/A|#[A-Z/0]+[!?]|N/A|n/a|NA|<NA>|NaN|nan|NULL")
# What a spreadsheet does to a cell, which a message would otherwise show as if nothing were wrong.
CAUSES = {
    NO_VALUE.pattern: "stands for a missing value: fill it in",
    r"[1-9],\d{3}|\d+[\xa0\u202f]\d{3}.*|\d+[.,]\d{3}[.,].+": "may have a thousands separator: drop it",
    r"\u2212[\d.,]+|\([\d.,]+\)|[\d.,]+-|[\uff0e-\uff19]+": "is no plain number: write it as in -1.5",
}

Splitter = Callable[[str], list[str]]
"""Cuts a line into its cells."""


class Row(NamedTuple):
    line: int
    cells: list[str]


def trimmed(line: str) -> str:
    """Return a line without the spaces and empty cells at its ends."""
    return line.strip().strip(SEPARATORS + " ")


def split_columns(line: str, separator: str | None = None) -> list[str]:
    """Split a line, and keep the empty cells before the last full one, so that each stays below its title."""
    line = line.rstrip().rstrip(SEPARATORS + " ")
    separator = separator or next((mark for mark in SEPARATORS if mark in line.lstrip()), " ")
    cells = [*map(str.strip, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))]
    while cells and not cells[-1]:
        cells.pop()
    # Tables with ragged rows come back from pandas with 1.0 for 1.
    return [WHOLE_NUMBER.sub(r"\1", text) if ".0" in text else text for text in cells]


def split_cells(line: str, separator: str | None = None) -> list[str]:
    """Split a line into its full cells. Spaces separate only where nothing else does."""
    return [cell for cell in split_columns(trimmed(line), separator) if cell]


class Table(NamedTuple):
    """A list's rows, without the empty ones and the comments, and the title rows above them."""

    titles: list[Row]
    rows: Iterator[Row]

    @classmethod
    def read(
        cls,
        file: Path,
        is_title: Callable[[Row], bool] = lambda _: False,
        split: Splitter = split_cells,
        *,
        comments: bool = True,
        is_photo: Callable[[str], bool] = lambda _: False,
        remedy: str = SAVE_AS_TEXT,
        lines: Iterable[tuple[int, str]] | None = None,
    ) -> Self:
        """Open a table. Up to five rows at its top are titles, for as long as `is_title` says so.

        Args:
            comments: false for a format in which # is part of the data.
            is_photo: tells a cell that names a photo, for a format in which a name like #12 may precede one.
            remedy: what to advise if the file is not text.
            lines: the file's `read_lines`, if the caller has begun to read them.
        """
        every = (Row(number, split(line)) for number, line in lines or read_lines(file, remedy))
        rows = (row for row in every if row.cells and not (comments and _is_comment(row, is_photo)))
        top, rows_from_top = peek(rows, MAX_TITLE_ROWS)
        titles = list(itertools.takewhile(is_title, top))
        return cls(titles, itertools.islice(rows_from_top, len(titles), None))


def _is_comment(row: Row, is_photo: Callable[[str], bool]) -> bool:
    if not COMMENT.match(first := row.cells[0]):
        return False
    return not (first[1:2].strip() and any(map(is_photo, row.cells[1:])))


def read_lines(file: Path, remedy: str = SAVE_AS_TEXT) -> Iterator[tuple[int, str]]:
    """Yield each line of a UTF-8 file with its number."""
    with explained_read(file), file.open(encoding="utf-8-sig", errors="surrogateescape") as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE), ""), start=1):
            if len(line) == MAX_LINE:
                raise InputError(f"{file}, line {number}: is over {MAX_LINE:,} characters long. {remedy}")
            if NOT_TEXT.search(line):
                raise InputError(f"{file}, line {number}: is not UTF-8 text. {remedy}")
            yield number, line


def peek(items: Iterator[T], count: int) -> tuple[list[T], Iterator[T]]:
    """Return the first items, and an iterator that still has them all."""
    first = list(itertools.islice(items, count))
    return first, itertools.chain(first, items)


def column_names(title: Row, below: Row) -> list[str]:
    """Return a title row's cells as bare lower-case words, each above its column of the row `below`."""
    names = [re.sub(r"[\W_]", "", cell.casefold()) for cell in title.cells]
    has_row_numbers = names[0] and len(names) + 1 == len(below.cells) and below.cells[0].isdecimal()
    return ["", *names] if has_row_numbers else names  # pandas and R give those no title


def whole_number(cell: str) -> int | None:
    """Parse a whole number from 0 up, also as NumPy or a spreadsheet writes it: 1.000 or 1.000000e+00."""
    if cell.isdecimal() and len(cell) < 10:
        return int(cell)
    if re.fullmatch(r"\d{1,9}[.,]0+|\d([.,]\d+)?[eE]\+0?\d", cell):
        number = float(cell.replace(",", "."))
        return int(number) if number.is_integer() else None
    return None


def numbers(cells: list[str]) -> list[float]:
    """Parse every word of these cells as a number, also with a decimal comma. If one is none, return none."""
    words = " ".join(cells).split()
    commas = [word for word in words if "," in word]
    if commas and (all(map(THOUSANDS.fullmatch, commas)) or any("." in word for word in words)):
        return []  # one of the marks may separate thousands
    try:
        values = [float(word.replace(",", ".")) for word in words]
    except ValueError:
        return []
    return values if all(abs(value) < LARGEST_NUMBER for value in values) else []


def bad_row(file: Path, row: Row, expected: str) -> InputError:
    """Return the error for a row that is not as `expected`, with what a spreadsheet may have done to it."""
    found = " ".join(row.cells)[:120]
    causes = [
        f" {cell[:40]!r} {CAUSES[form]}." for form in CAUSES for cell in row.cells if re.fullmatch(form, cell)
    ]
    return InputError(f"{file}, line {row.line}: found {found!r}. Expected {expected}.{''.join(causes[:1])}")
