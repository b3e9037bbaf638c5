"""Text files of rows, as editors and spreadsheets save them, read one line at a time."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .errors import InputError

SEPARATORS = "\t;,"
WHOLE_NUMBER = re.compile(r"^(?![1-9]\d{0,2}\.000$)(\d+)\.0+$")  # but 1.000 may be a thousand
COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])(\s|$|[^/.]*$)")  # but not #REF!, or a folder such as #1/
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the second stand for bytes that did not decode
TITLE_ROWS = 5  # that a reader should allow above its list
MAX_LINE = 1 << 16
NO_VALUE = re.compile(r"#N/A|#[A-Z/0]+[!?]|N/A|n/a|NA|<NA>|NaN|nan|NULL")
# What a spreadsheet does to a cell, which a message would otherwise show as if nothing were wrong.
CAUSES = {
    NO_VALUE.pattern: "stands for a missing value: fill it in",
    r"[1-9],\d{3}|\d+[\xa0\u202f]\d{3}.*|\d+[.,]\d{3}[.,].+": "may have a thousands separator: drop it",
    r"\u2212[\d.,]+|\([\d.,]+\)|[\d.,]+-|[\uff0e-\uff19]+": "is no plain number: write it as in -1.5",
}


class Row(NamedTuple):
    line: int
    cells: list[str]


def split_columns(line: str, separator: str | None = None) -> list[str]:
    """With the empty cells before the last full one, so that each stays below its title."""
    line = line.rstrip().rstrip(SEPARATORS + " ")
    separator = separator or next((mark for mark in SEPARATORS if mark in line.lstrip()), " ")
    cells = [*map(str.strip, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))]
    while cells and not cells[-1]:
        cells.pop()
    # Tables with ragged rows come back from pandas with 1.0 for 1.
    return [WHOLE_NUMBER.sub(r"\1", text) if ".0" in text else text for text in cells]


def split_cells(line: str, separator: str | None = None) -> list[str]:
    """The full cells. By default, spaces separate only where nothing else does, so names can hold them."""
    return [cell for cell in split_columns(line.strip().lstrip(SEPARATORS + " "), separator) if cell]


def split_around(suffixes: Iterable[str]) -> Callable[[str], list[str]]:
    """For rows with one path, which can hold any separator. The true one is the one that follows it."""
    path_end = rf"({'|'.join(map(re.escape, suffixes))})"
    then_mark = re.compile(rf'{path_end}"? *([{SEPARATORS}])', re.IGNORECASE)
    then_space = re.compile(rf"{path_end} ", re.IGNORECASE)

    def split(line: str) -> list[str]:
        line = line.strip().strip(SEPARATORS + " ")
        if found := then_mark.search(line):
            return split_cells(line, found[2])
        if found := then_space.search(line):
            return [line[: found.end(1)], *split_cells(line[found.end(1) :])]
        return split_cells(line)

    return split


def read_rows(
    file: Path,
    split: Callable[[str], list[str]] = split_cells,
    remedy: str = "Save it as UTF-8, from a spreadsheet as CSV.",
) -> Iterator[Row]:
    """The rows that are not empty. `remedy` is for a file that is not text."""
    try:
        with file.open(encoding="utf-8-sig", errors="surrogateescape") as text:
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE), ""), start=1):
                if len(line) == MAX_LINE:
                    raise InputError(f"{file}, line {number}: is over {MAX_LINE:,} characters long. {remedy}")
                if NOT_TEXT.search(line):
                    raise InputError(f"{file}, line {number}: is not UTF-8 text. {remedy}")
                row = Row(number, split(line))
                if row.cells:
                    yield row
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}). Check the path.") from error


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters


def plain_name(name: str) -> str:
    """A person's or a group's, so that two names that print alike are equal."""
    return " ".join(composed(name).split())


def whole_number(cell: str) -> int | None:
    """A whole number from 0 up, also as NumPy or a spreadsheet writes it: 1.000 or 1.000000e+00."""
    if cell.isdecimal() and len(cell) < 10:
        return int(cell)
    if re.fullmatch(r"\d{1,9}[.,]0+|\d([.,]\d+)?[eE]\+0?\d", cell):
        number = float(cell.replace(",", "."))
        return int(number) if number.is_integer() else None
    return None


def bad_row(file: Path, row: Row, expected: str) -> InputError:
    found = " ".join(row.cells)[:120]
    causes = [
        f" {cell[:40]!r} {CAUSES[form]}." for form in CAUSES for cell in row.cells if re.fullmatch(form, cell)
    ]
    return InputError(f"{file}, line {row.line}: found {found!r}. Expected {expected}.{''.join(causes[:1])}")
