"""Pairs lists in LFW's layout, and in the one that CALFW and CPLFW share."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..data.images import PHOTO_SUFFIXES
from ..runtime.errors import InputError
from ..runtime.rows import TITLE_ROWS, Row, bad_row, read_rows
from .verification import FOLDS

IMAGE_NAME = re.compile(rf"({'|'.join(map(re.escape, PHOTO_SUFFIXES))})\b", re.IGNORECASE)


class Mention(NamedTuple):
    """An image's path below the folder of images, and the line that names it."""

    path: str
    line: int


@dataclass(frozen=True)
class PairList:
    images: list[Mention]
    """Pair i is images 2i and 2i + 1."""
    same: list[bool]
    folds: int


def read_pair_list(file: Path) -> PairList:
    """The first row that is not a title tells the layout."""
    rows = list(read_rows(file, remedy="Save a pairs list as UTF-8; end a pickled set's name in .bin."))
    for start, row in enumerate(rows[: TITLE_ROWS + 1]):
        if len(row.cells) <= 2 and all(map(_is_number, row.cells)):
            return _lfw(file, row, rows[start + 1 :])
        if IMAGE_NAME.search(" ".join(row.cells)):
            return _two_lines_a_pair(file, rows[start:])
    raise InputError(
        f"{file}, line {rows[0].line if rows else 1}: this is not the start of a pairs list. LFW's layout "
        "starts with its folds and their size, such as `10 300`; CALFW's and CPLFW's with `image.jpg label`."
    )


def _lfw(file: Path, header: Row, rows: list[Row]) -> PairList:
    images, same = [], []
    for row in rows:
        match row.cells:
            case [name, i, j] if _is_number(i) and _is_number(j):
                other = name
            case [name, i, other, j] if _is_number(i) and _is_number(j) and other != name:
                pass
            case _:
                raise bad_row(file, row, "`name i j` for one person or `name1 i name2 j` for two")
        images += [Mention(f"{who}/{who}_{int(n):04d}.jpg", row.line) for who, n in ((name, i), (other, j))]
        same.append(name == other)
    # LFW's development lists state no folds: they have all genuine pairs, then all impostors.
    folds, size = [1, *map(int, header.cells)][-2:]
    if not sum(same) == len(same) - sum(same) == folds * size:
        raise InputError(
            f"{file}, line {header.line}: announces {folds * size} pairs of each kind, but {sum(same)} "
            f"genuine and {len(same) - sum(same)} impostor pairs follow. Restore the list or mend the line."
        )
    return PairList(images, same, folds if folds > 1 and size else FOLDS)


def _two_lines_a_pair(file: Path, rows: list[Row]) -> PairList:
    images, labels = [], []
    for row in rows:
        *words, last = row.cells
        if not words or not _is_number(last):
            raise bad_row(file, row, "`image.jpg label`, with 0 for two people and 1 or more for one")
        images.append(Mention(" ".join(words).replace("\\", "/"), row.line))
        labels.append(int(last))
    for row, label, partner in zip(rows[1::2], labels[1::2], labels[::2], strict=False):
        if bool(label) != bool(partner):
            raise bad_row(file, row, f"label {partner}, as in the row before, since two rows make a pair")
    if len(rows) % 2:
        raise InputError(
            f"{file}, line {rows[-1].line}: has no partner. Two rows make a pair: add the other."
        )
    return PairList(images, [label != 0 for label in labels[::2]], FOLDS)


def _is_number(cell: str) -> bool:
    return cell.isdecimal() and len(cell) < 10
