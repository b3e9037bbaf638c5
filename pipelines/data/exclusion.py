"""Turning `data.exclude` into the classes that each set loses."""

import logging
import re
import string
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from ..runtime.errors import InputError
from ..runtime.outages import StorageUnavailable
from ..runtime.rows import SEPARATORS, bad_row, composed, read_rows, split_cells
from .formats.interface import Reading, Source
from .formats.recordio import NAMES_FILE, read_names
from .photos.people import People

log = logging.getLogger(__name__)

QUOTED_CELL = re.compile(rf'"(?:[^"]|"")*" *([{SEPARATORS}]|$)')


def excluded_classes(sources: Sequence[Source], entries: Sequence[str], reading: Reading) -> list[list[int]]:
    """For each set, the classes to leave out. An entry is an identity, or the absolute path of a list."""
    lists = {entry: _read_list(Path(entry), reading) for entry in entries if entry.startswith("/")}
    if written_out := [entry for entry in entries if entry not in lists]:
        lists["data.exclude"] = written_out
    classes = [_classes_by_identity(source) for source in sources] if lists else []
    excluded: list[list[int]] = [[] for _ in sources]
    for origin, identities in lists.items():
        unique = dict.fromkeys(map(_normal, identities))
        if not unique:
            raise InputError(f"{origin}: lists no identity. Fill it, or take it out of data.exclude.")
        unmatched = []
        for identity in unique:
            matches = _matches(identity, classes, origin)
            for number, label in matches:
                excluded[number].append(label)
            if not matches:
                unmatched.append(identity)
        examples = ", ".join(map(repr, unmatched[:3])) + (" ..." if len(unmatched) > 3 else "")
        if len(unmatched) == len(unique):
            raise InputError(
                f"{origin}: none of its {len(unique):,} identities ({examples}) is in data.train, which has "
                f"such ones as {next(iter(classes[0]), '')!r}. Correct it or take it out of data.exclude; "
                "write a file or folder with a slash, as in ./test."
            )
        log.log(
            logging.WARNING if unmatched else logging.INFO,
            f"{origin}: {len(unique) - len(unmatched):,} of its {len(unique):,} identities are left out"
            + (f"; the others are not in data.train ({examples})" if unmatched else ""),
        )
    return excluded


def _matches(identity: str, classes: list[dict[str, int]], origin: str) -> list[tuple[int, int]]:
    numbers: Iterable[int] = range(len(classes))
    if prefixed := re.fullmatch(r"set([0-9]{1,9}):\s*(.+)", identity):
        numbers, identity = [number for number in numbers if number + 1 == int(prefixed[1])], prefixed[2]
    matches = [(number, classes[number][identity]) for number in numbers if identity in classes[number]]
    if len(matches) > 1 and identity.isdigit():
        choices = " or ".join(f"set{number + 1}:{identity}" for number, _ in matches)
        raise InputError(
            f"{origin}: {identity} is a different identity in each of several sets. Write {choices}."
        )
    return matches


def _classes_by_identity(source: Source) -> dict[str, int]:
    classes = {_normal(name): label for label, name in enumerate(source.names())}
    # Where names are numbers, a label beside them would stand for somebody else.
    if source.index.identities.dtype.kind == "i" and not any(map(str.isdigit, classes)):
        classes |= {str(stored): label for label, stored in enumerate(source.index.identities.tolist())}
    return classes


def _read_list(path: Path, reading: Reading) -> list[str]:
    try:
        if (path / NAMES_FILE).exists():
            return read_names(path / NAMES_FILE)
        if path.is_dir():
            return reading.patience.retry_on_outage(partial(_people_in, path, reading))
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Correct data.exclude.") from error
    rows = [row for row in read_rows(path, _one_name) if not row.cells[0].startswith("#")]
    if wide := next((row for row in rows if len(row.cells) > 1), None):
        raise bad_row(path, wide, "one identity a row. Delete the other columns")
    return [row.cells[0] for row in rows]


def _people_in(folder: Path, reading: Reading) -> list[str]:
    """An identity that is overlooked here would be trained on."""
    people = People(folder, reading.person_depth, reading.suffixes)
    names = [name for name, _ in people]
    if lost := people.lost_volume():
        raise StorageUnavailable(f"data.exclude: {folder}: {lost}")
    for note in filter(None, [people.dead_links(), *people.notes()]):
        log.warning("data.exclude: %s: %s", folder, note)
    return names


def can_be_listed(name: str) -> bool:
    """Whether a name is read back unchanged from a line of an exclusion list."""
    return name.isprintable() and not name.startswith("#") and _one_name(name) == [name]


def _one_name(line: str) -> list[str]:
    """A name can hold any separator. A spreadsheet then quotes it, and may add empty cells."""
    text = line.strip(SEPARATORS + string.whitespace)
    if quoted := QUOTED_CELL.match(text):
        return split_cells(text, quoted[1] or ",")
    return [text] * bool(text)


def _normal(name: str) -> str:
    return composed(name.strip())
