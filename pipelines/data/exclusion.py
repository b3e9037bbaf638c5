"""Turning `data.exclude` into the identities that each set loses."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path

from ..runtime.errors import InputError, explained_read
from ..runtime.outages import StorageUnavailable
from ..runtime.rows import COMMENT, SEPARATORS, Table, bad_row, split_cells, trimmed
from .formats.interface import Source
from .formats.recordio import NAMES_FILE, read_names
from .photos.listing import list_files
from .photos.names import composed, letters_of, plain_name
from .photos.reading import Reading

log = logging.getLogger(__name__)

KEY = "data.exclude"
QUOTED_CELL = re.compile(rf'"(?:[^"]|"")*" *([{SEPARATORS}]|$)')
TYPING_ERROR = 0.85  # difflib's ratio

LabelsByName = dict[str, list[int]]
"""A set's labels by the name or the number that stands for them."""


def excluded_classes(sources: Sequence[Source], entries: Sequence[str], reading: Reading) -> list[list[int]]:
    """Return the labels to leave out of each set. An entry is an identity, or the absolute path of a list."""
    lists = {entry: _read_list(Path(entry), reading) for entry in entries if entry.startswith("/")}
    if written_out := [entry for entry in entries if entry not in lists]:
        lists[KEY] = written_out
    spelled: Callable[[str], str] = (
        (lambda name: composed(name.strip())) if reading.as_first_release else plain_name
    )
    known = [_labels_by_name(source, spelled, reading) for source in sources] if lists else []
    excluded: list[list[int]] = [[] for _ in sources]
    for origin, identities in lists.items():
        if not (matches := {name: _matches(name, known, origin) for name in map(spelled, identities)}):
            raise InputError(f"{origin}: lists no identity. Fill it, or take it out of {KEY}.")
        for found in matches.values():
            for number, labels in found.items():
                excluded[number] += labels
        unmatched = [name for name, found in matches.items() if not found]
        if unmatched and not reading.as_first_release:
            _refuse_near_miss(
                origin, unmatched, [name for each in known for name in each if name not in matches]
            )
        examples = ", ".join(map(repr, unmatched[:3])) + (" ..." if len(unmatched) > 3 else "")
        if len(unmatched) == len(matches):
            raise InputError(
                f"{origin}: none of its {len(matches):,} identities ({examples}) is in data.train, which has "
                f"such ones as {next(iter(known[0]), '')!r}. Correct it or take it out of {KEY}; "
                "write a file or folder with a slash, as in ./test."
            )
        log.log(
            logging.WARNING if unmatched else logging.INFO,
            f"{origin}: {len(matches) - len(unmatched):,} of its {len(matches):,} identities are left out"
            + (f"; the others are not in data.train ({examples})" if unmatched else ""),
        )
    return excluded


def can_be_listed(name: str) -> bool:
    """Whether a name is read back unchanged from a line of an exclusion list."""
    return name.isprintable() and not COMMENT.match(name) and _split_one_name(name) == [name]


def _matches(identity: str, known: list[LabelsByName], origin: str) -> dict[int, list[int]]:
    numbers: Iterable[int] = range(len(known))
    if prefixed := re.fullmatch(r"set([0-9]{1,9}):\s*(.+)", identity):
        numbers, identity = [number for number in numbers if number + 1 == int(prefixed[1])], prefixed[2]
    matches = {number: known[number][identity] for number in numbers if identity in known[number]}
    if len(matches) > 1 and identity.isdigit():
        choices = " or ".join(f"set{number + 1}:{identity}" for number in matches)
        raise InputError(
            f"{origin}: {identity} is a different identity in each of several sets. Write {choices}."
        )
    return matches


def _refuse_near_miss(origin: str, unmatched: list[str], trained_on: list[str]) -> None:
    """Refuse a name that is spelled almost as a training identity is, since that one would be trained on."""
    alike = {letters_of(name): name for name in trained_on}
    for name in unmatched:
        close = [alike[letters]] if (letters := letters_of(name)) and letters in alike else []
        if origin == KEY and not name.isdigit():  # few and typed. A long list holds similar names by chance
            close = close or get_close_matches(name, trained_on, 1, TYPING_ERROR)
        if close:
            raise InputError(
                f"{origin}: {name!r} is not in data.train, but {close[0]!r} is, and would be trained on. "
                "If they are one person, spell it so. If not, take it out."
            )


def _labels_by_name(source: Source, spelled: Callable[[str], str], reading: Reading) -> LabelsByName:
    labels = defaultdict[str, list[int]](list)
    for label, name in enumerate(map(spelled, source.names())):
        labels[name] = [label] if reading.as_first_release else [*labels[name], label]
    # Where names are numbers, a label beside them would stand for somebody else.
    if source.index.identities.dtype.kind == "i" and not any(map(str.isdigit, labels)):
        labels |= {str(stored): [label] for label, stored in enumerate(source.index.identities.tolist())}
    return dict(labels)


def _read_list(path: Path, reading: Reading) -> Sequence[str]:
    with explained_read(path, f"Correct {KEY}."):
        if (path / NAMES_FILE).exists():
            return list(filter(None, read_names(path / NAMES_FILE)))  # an erased name is empty
        if path.is_dir():
            return reading.patience.retry_on_outage(partial(_people_in, path, reading))
    rows = list(Table.read(path, split=_split_one_name).rows)
    if wide := next((row for row in rows if len(row.cells) > 1), None):
        raise bad_row(path, wide, "one identity a row. Delete the other columns")
    return [row.cells[0] for row in rows]


def _people_in(folder: Path, reading: Reading) -> Sequence[str]:
    try:
        images = list_files(folder, replace(reading, unlabelled=False))
    except StorageUnavailable as away:
        raise StorageUnavailable(f"{KEY}: {away}") from away
    for note in images.notes:  # an identity that is overlooked here would be trained on
        log.warning("%s: %s: %s", KEY, folder, note)
    return images.people


def _split_one_name(line: str) -> list[str]:
    """Split a line whose name can hold any separator. A spreadsheet quotes it, and may add empty cells."""
    if quoted := QUOTED_CELL.match(text := trimmed(line)):
        return split_cells(text, quoted[1] or ",")
    return [text] * bool(text)
