"""The file of --groups: a person or an image's path in each row, and its group."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from ...data.photos.images import is_photo_name
from ...data.photos.names import composed, plain_name, plain_path, stem
from ...runtime.errors import InputError
from ...runtime.rows import (
    MAX_TITLE_ROWS,
    SEPARATORS,
    Row,
    Table,
    bad_row,
    column_names,
    split_columns,
)
from .pair_tables import PATH_END, group_name

log = logging.getLogger(__name__)

MAX_GROUPS = 1000
SAMPLED_ROWS, MOST_WORDS = 1000, 16

Key = tuple[bool, str]
"""Whether it is an image, and its name or its person's."""


class _Known:
    """Finds what a cell stands for, also in another case, without zeros, or by a longer or bare path."""

    def __init__(self, names: Sequence[str], people: Sequence[str]) -> None:
        self._exact = {(True, composed(name)): (True, name) for name in names}
        self._exact |= {(False, person): (False, person) for person in people if person}
        self._loose, self._by_file_name = defaultdict[Key, set[Key]](set), defaultdict[str, set[Key]](set)
        for (is_image, name), key in self._exact.items():
            self._loose[is_image, _loosely(name)].add(key)
            if is_image:
                self._by_file_name[_loosely(name.rpartition("/")[2])].add(key)

    def find(self, cell: str) -> Key | None:
        if key := self._exact.get((False, plain_name(cell))):
            return key
        parts = composed(plain_path(cell)).split("/")
        for name in ("/".join(parts[start:]) for start in range(len(parts))):
            for is_image in (True,) if is_photo_name(name) else (False, True):
                if key := self._exact.get((is_image, name)):
                    return key
                if len(keys := self._loose.get((is_image, _loosely(name)), ())) == 1:
                    return next(iter(keys))
        keys = self._by_file_name.get(_loosely(cell), ()) if is_photo_name(cell) else ()
        return next(iter(keys)) if len(keys) == 1 else None


def read_groups(file: Path, names: Sequence[str], people: Sequence[str]) -> list[str]:
    """Return each image's group, or "" if it has none. An image's own row wins over its person's."""
    known = _Known(names, people)
    rows = list(Table.read(file, split=lambda line: _split(line, known)).rows)
    key_at = _key_column(rows, known)
    keys = [known.find(row.cells[key_at]) if key_at < len(row.cells) else None for row in rows]
    if not any(keys):
        raise InputError(
            f"{file}: names no person or image of the set, which has such ones as {people[0]!r} and "
            f"{names[0]!r}. Give one of them in each row, and then its group."
        )
    start = next(at for at, key in enumerate(keys) if key)
    group_at = _group_column(
        file, rows[:start], [row for row, key in zip(rows, keys, strict=True) if key], key_at
    )

    stated, spellings = dict[Key, tuple[str, int]](), dict[str, str]()
    for row, key in zip(rows, keys, strict=True):
        group = group_name("".join(row.cells[group_at : group_at + 1]))
        if key and group:
            group = spellings.setdefault(group.casefold(), group)
            if (earlier := stated.setdefault(key, (group, row.line)))[0] != group:
                raise InputError(
                    f"{file}, line {row.line}: puts {key[1]} in {group!r}, and line {earlier[1]} in "
                    f"{earlier[0]!r}. Keep one, and evaluate another grouping with another file."
                )
    if not 0 < len(spellings) <= MAX_GROUPS:
        raise InputError(
            f"{file}: has {len(spellings):,} groups, and svface takes 1 to {MAX_GROUPS:,}. Check its columns."
        )
    first = start if start <= MAX_TITLE_ROWS else 0
    if unknown := [row for row, key in zip(rows[first:], keys[first:], strict=True) if not key]:
        text = "%s: %d row(s) name no person or image of the set, such as line %d: %r"
        log.warning(text, file, len(unknown), unknown[0].line, " ".join(unknown[0].cells)[:80])
    groups = [
        stated.get((True, name), stated.get((False, person), ("", 0)))[0]
        for name, person in zip(names, people, strict=True)
    ]
    if "" in groups:
        text = "%s: gives no group to %d of %d images, such as %s. They count only in the overall figures."
        log.warning(text, file, groups.count(""), len(groups), names[groups.index("")])
    return groups


def _split(line: str, known: _Known) -> list[str]:
    """Split a line at the separator that leaves a known cell, since a path or a name can hold any."""
    after_path = PATH_END.search(line)
    marks = [*filter(None, [after_path and after_path[1]]), *(mark for mark in SEPARATORS if mark in line)]
    choices = [split_columns(line, mark) for mark in marks]
    words = split_columns(line, " ")
    if words and not marks and known.find(whole := " ".join(words)):
        return [whole]
    for at in range(min(len(words) - 1, MOST_WORDS), 0, -1):  # the longest name first
        if set(group := " ".join(words[at:])).isdisjoint(SEPARATORS):
            choices.append([" ".join(words[:at]), group])
    usable = (cells for cells in choices if any(map(known.find, cells)))
    return next(usable, choices[0] if choices else words)


def _key_column(rows: list[Row], known: _Known) -> int:
    """Return the column of paths, or else of people. Row numbers can pass for people, but have no title."""
    sample = rows[:: len(rows) // SAMPLED_ROWS + 1]
    found = {(at, key) for row in sample for at, cell in enumerate(row.cells) if (key := known.find(cell))}
    counts, paths = Counter(at for at, _ in found), {at for at, (is_image, _) in found if is_image}
    has_index = bool(rows) and not rows[0].cells[0]
    return max(
        sorted(counts), key=lambda at: (at in paths, not (has_index and at == 0), counts[at]), default=0
    )


def _group_column(file: Path, above: list[Row], rows: list[Row], key_at: int) -> int:
    widest = max(rows, key=lambda row: len(row.cells))
    width = len(widest.cells)
    others = [
        at for at in range(width) if at != key_at and any(row.cells[at : at + 1] > [""] for row in rows)
    ]
    titles = column_names(above[-1], widest) if above else []
    if len(others) > 1 and len(titles) == width:
        others = [at for at in others if titles[at] == "group"] or [at for at in others if titles[at]]
    if len(others) != 1:
        raise bad_row(
            file, widest, "a person or a path, and its group. Among more columns, title one `group`"
        )
    return others[0]


def _loosely(name: str) -> str:
    return (name.lstrip("0") or "0") if name.isdecimal() else stem(name).casefold()
