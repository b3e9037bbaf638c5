"""The three lists of IJB-B and IJB-C, in insightface's layout."""

import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...data.photos.image_lists import split_at_photo
from ...data.photos.images import is_photo_name
from ...data.photos.template import fit
from ...runtime.errors import InputError
from ...runtime.rows import SEPARATORS, Row, Table, bad_row, numbers

TO_SPACES = bytes.maketrans(f'{SEPARATORS}"\r'.encode(), b"    \n")
PAIR = "`template1 template2 same`, with 1 or 0 for the last"


@dataclass(frozen=True)
class Ijb:
    name: str
    file: Path
    """The list of the images."""
    names: list[str]
    landmarks: np.ndarray
    scores: np.ndarray
    templates: np.ndarray
    """Each image's template, numbered from 0."""
    media: np.ndarray
    pairs: np.ndarray
    same: np.ndarray


def read_ijb(folder: Path) -> Ijb:
    """Read the three lists in a folder that is meta/ or its parent."""
    ending = "face_tid_mid.txt"
    found = [
        path for path in (*folder.glob(f"meta/*{ending}"), *folder.glob(f"*{ending}")) if path.name[0] != "."
    ]
    if len(found) != 1:
        raise InputError(
            f"{folder}: has {len(found)} files like meta/ijbc_{ending}, not one. "
            "Give the folder of IJB-B or of IJB-C, with meta/ and loose_crop/ in it."
        )
    membership, prefix = found[0], found[0].name.removesuffix(ending)
    marks = membership.with_name(f"{prefix}name_5pts_score.txt")
    names, ids, points = list[str](), [], []
    members = _photo_rows(membership, 2, "`image.jpg template media`")
    marked = _photo_rows(marks, 11, "`image.jpg x1 y1 .. x5 y5 score`")
    for member, mark in itertools.zip_longest(members, marked):
        if not member or not mark:
            raise InputError(
                f"{marks if member else membership}: ends after {len(names):,} images, before "
                f"{(membership if member else marks).name} does. Copy both again."
            )
        if mark[0].cells[0] != member[0].cells[0]:
            raise bad_row(
                marks, mark[0], f"{member[0].cells[0]}, as in line {member[0].line} of {membership.name}"
            )
        if not all(number.is_integer() for number in member[1]):
            raise bad_row(membership, member[0], "whole numbers for the template and the media")
        if not fit(np.reshape(mark[1][:10], (5, 2))):
            raise bad_row(marks, mark[0], "five points of a face")
        names.append(member[0].cells[0].replace("\\", "/"))
        ids.append(member[1])
        points.append(mark[1])
    if not names:
        raise InputError(f"{membership}: names no image. Copy it again.")
    (templates, media), table = np.array(ids).T, np.array(points)
    known, templates = np.unique(templates, return_inverse=True)
    pairs, same = _pairs(membership.with_name(f"{prefix}template_pair_label.txt"), known)
    landmarks = table[:, :10].reshape(-1, 5, 2)
    return Ijb(
        prefix.strip("_") or "ijb", marks, names, landmarks, table[:, 10], templates, media, pairs, same
    )


def _photo_rows(file: Path, count: int, expected: str) -> Iterator[tuple[Row, list[float]]]:
    table = Table.read(
        file, lambda row: not (numbers(row.cells[1:]) or is_photo_name(row.cells[0])), split_at_photo
    )
    for row in table.rows:
        if len(values := numbers(row.cells[1:])) != count:
            raise bad_row(file, row, expected)
        yield row, values


def _pairs(file: Path, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs and their labels. NumPy parses IJB-C's 15 million; rows are read only for an error."""
    try:
        first = next(Table.read(file, _is_title).rows)
        text = file.read_bytes().replace(b"\r\n", b"\n").translate(TO_SPACES)
        comments = "# " if b"#" in text else None  # NumPy's own # would drop a row that starts with #N/A
        table = np.loadtxt(
            io.BytesIO(text), comments=comments, skiprows=first.line - 1, ndmin=2, encoding="utf-8-sig"
        )
        pairs = np.searchsorted(known, table[:, :2]).clip(max=len(known) - 1).astype(np.int32)
        valid = (
            table.shape[1] == 3
            and (known[pairs] == table[:, :2]).all()
            and np.isin(table[:, 2], (0, 1)).all()
        )
    except (StopIteration, ValueError):
        valid = False
    if not valid:
        templates = set(known.tolist())
        for row in Table.read(file, _is_title).rows:
            if len(values := numbers(row.cells)) != 3 or values[2] not in (0, 1):
                raise bad_row(file, row, PAIR)
            if not templates.issuperset(values[:2]):
                raise bad_row(file, row, "two templates that the list of images has")
        raise InputError(f"{file}: is not a list of pairs. Each row must be {PAIR}.")
    same = table[:, 2] == 1
    if same.all() or not same.any():
        raise InputError(
            f"{file}: has {same.sum():,} genuine and {(~same).sum():,} impostor pairs. Give both."
        )
    return pairs, same


def _is_title(row: Row) -> bool:
    """Return whether a row is a title. A first pair with one corrupt cell is not."""
    words = " ".join(row.cells).split()
    return not numbers(row.cells) and sum(word[0].isdecimal() for word in words) < 2
