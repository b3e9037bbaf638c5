"""Pair lists with a pair in each row: `path1 path2 label`, or a wider table such as BFW's."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...data.photos.image_lists import PHOTO_ENDING
from ...data.photos.images import is_photo_name
from ...data.photos.names import plain_name
from ...runtime.errors import InputError
from ...runtime.rows import (
    NO_VALUE,
    SEPARATORS,
    Row,
    bad_row,
    column_names,
    peek,
    split_columns,
    trimmed,
    whole_number,
)

PATH_END = re.compile(rf'{PHOTO_ENDING}"?(?: *([{SEPARATORS}])| )', re.IGNORECASE)
LABEL_TITLES = "same", "issame", "sameperson", "genuine", "isgenuine", "match", "ismatch", "label"
LABELS = {
    **dict.fromkeys(("1", "true", "yes", "same", "genuine", "match"), True),
    **dict.fromkeys(
        ("0", "-1", "false", "no", "diff", "different", "impostor", "imposter", "mismatch"), False
    ),
}
GROUP_TITLES = ("att1", "att2"), ("group1", "group2")  # of the first image and of the second
SAMPLED_ROWS = 200
A_PAIR = "`path1 path2 label`, with 1 for one person and 0 for two"


class Mention(NamedTuple):
    """An image's path below the folder of images, and a line that names it."""

    path: str
    line: int
    group: str = ""


class Pair(NamedTuple):
    first: Mention
    second: Mention
    same: bool
    fold: str = ""
    """Empty if the list states no folds."""


def split_pair_row(line: str) -> list[str]:
    """Split a row of pairs. A path can hold any separator, so the true one follows the first path."""
    found = PATH_END.search(line.strip())
    if not found or found[1]:
        return split_columns(line, found[1] if found else None)
    return split_columns(line, " ") if '"' in line else _split_at_spaces(line)


def table_pairs(file: Path, titles: Sequence[Row], rows: Iterator[Row]) -> Iterator[Pair]:
    """Yield a table's pairs one at a time, since BFW has nearly a million."""
    first, rows = peek(rows, SAMPLED_ROWS)
    columns = _titled_columns(titles, first[0])
    if not columns:  # with no titles to keep to, several tabs are one gap
        first, rows = list(map(filled, first)), map(filled, rows)
    left, right, *more = (at for at, cell in enumerate(first[0].cells) if is_photo_name(cell))
    if more:
        raise bad_row(file, first[0], f"two paths and no more: {A_PAIR}")
    fold = columns.get("fold")
    label = next((columns[title] for title in LABEL_TITLES if title in columns), None)
    label = _label_column(file, first, fold) if label is None else label
    size, negatives = max(left, right, label, fold or 0) + 1, set[str]()
    group_at = next(([columns[a], columns[b]] for a, b in GROUP_TITLES if {a, b} <= columns.keys()), [])
    for row in rows:
        cells = row.cells
        if len(cells) < size or not (is_photo_name(cells[left]) and is_photo_name(cells[right])):
            raise bad_row(file, row, f"the same cells as in line {first[0].line}: {A_PAIR}")
        if not columns and len(cells) != len(first[0].cells):
            raise bad_row(file, row, f"{len(first[0].cells)} cells, as in line {first[0].line}")
        if (word := _label_word(cells[label])) not in LABELS:
            raise bad_row(file, row, f"1 for one person or 0 for two, in the place of {cells[label]!r}")
        if fold is not None and not cells[fold]:
            raise bad_row(file, row, f"its fold in cell {fold + 1}")
        if word in ("0", "-1"):
            negatives.add(word)
            if len(negatives) > 1:
                raise bad_row(file, row, "0 or -1 for two people, not both. Take out unlabelled pairs")
        groups = ["".join(cells[at : at + 1]) for at in group_at] or ["", ""]
        one, other = (
            Mention(cells[at].replace("\\", "/"), row.line, group_name(group))
            for at, group in zip((left, right), groups, strict=True)
        )
        yield Pair(one, other, LABELS[word], "" if fold is None else cells[fold])


def group_name(cell: str) -> str:
    """Return the group that a cell names, or "" for a missing value. NA is a group: North America."""
    return "" if cell != "NA" and NO_VALUE.fullmatch(cell) else plain_name(cell)


def filled(row: Row) -> Row:
    return Row(row.line, [cell for cell in row.cells if cell])


def _split_at_spaces(line: str) -> list[str]:
    """Split a row at spaces. A path runs from the number or path before it to its ending, spaces and all."""
    cells, words = list[str](), list[str]()
    for word in re.split("[ \t]", trimmed(line)):
        if is_photo_name(word):
            cells.append(" ".join([*words, word]))
            words = []
        elif not words and (whole_number(word) is not None or word.lower() in ("", "-1", "true", "false")):
            cells.append(word)
        else:
            words.append(word)
    return [cell for cell in (*cells, *words) if cell]


def _titled_columns(titles: Sequence[Row], first: Row) -> dict[str, int]:
    """The columns of the label, the fold and the groups, in a table that has more than paths and labels."""
    for row in reversed(titles):
        names = column_names(row, first)
        wanted = "fold", *LABEL_TITLES, *itertools.chain(*GROUP_TITLES)
        columns = {name: names.index(name) for name in wanted if name in names}
        needed = [at for name, at in columns.items() if name in ("fold", *LABEL_TITLES)]
        if needed and len(filled(row).cells) > 3 and max(needed) < len(first.cells):
            return columns
    return {}


def _label_column(file: Path, rows: list[Row], fold: int | None) -> int:
    """Return the one column that holds labels in the first rows."""
    cells = rows[0].cells
    found = [at for at, cell in enumerate(cells) if at != fold and _label_word(cell) in LABELS]
    if len(found) > 1:
        whole = [row.cells for row in rows if len(row.cells) == len(cells)]
        found = [at for at in found if all(_label_word(each[at]) in LABELS for each in whole)] or found
    if not found:
        raise bad_row(file, rows[0], A_PAIR)
    if len(found) > 1:
        raise InputError(
            f"{file}, line {rows[0].line}: cells {found[0] + 1} and {found[1] + 1} could both be the label. "
            "Add a row of titles, with `label` above the labels and `fold` above any folds."
        )
    return found[0]


def _label_word(cell: str) -> str:
    if (word := cell.lower()) in LABELS:
        return word
    number = whole_number(word.removeprefix("-"))  # NumPy writes 1.000000e+00
    return word if number is None else str(-number if word[0] == "-" else number)
