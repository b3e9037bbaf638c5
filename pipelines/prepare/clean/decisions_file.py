"""decisions.csv: written for a person to edit in a spreadsheet, and read back as that saves it."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.formats.aligned import FORMULA_STARTS, path_cell
from ...data.photos.image_set import ImageSet
from ...data.photos.names import composed, plain_name
from ...data.photos.strings import StringIndex
from ...runtime.errors import InputError
from ...runtime.progress import tracked
from ...runtime.rows import SEPARATORS, Row, Table, split_columns
from .decisions import ACTIONS_AND_REASONS, MATCH_IS_IN_BENCHMARK, SEPARATED_NAME, Decisions
from .images import Benchmarks

log = logging.getLogger(__name__)

COLUMNS = "image", "identity", "action", "new_identity", "reason", "score", "match"
NEEDED = COLUMNS[:4]
DROP = -1
SPREADSHEET_ROWS = 1 << 20


class Labelling(NamedTuple):
    labels: np.ndarray
    """For each position, an index into `identities`, or `DROP`."""
    identities: list[str]


class DecisionRow(NamedTuple):
    line: int
    image: str
    identity: str
    action: str
    new_identity: str
    reason: str
    match: str
    cells: list[str]
    columns: dict[str, int]
    """Where `cells` has each column, or -1."""
    separator: str


def write_decisions(file: Path, decisions: Decisions, images: ImageSet, benchmarks: Benchmarks) -> int:
    """Return the number of rows."""
    positions = np.flatnonzero(decisions.rows["kind"])
    with file.open("w", encoding="utf-8", newline="") as text:
        table = csv.writer(text, lineterminator="\n")
        table.writerow(COLUMNS)
        for position in tracked(map(int, positions), "Writing the decisions", len(positions)):
            kind, _, match, score = decisions.rows[position].item()
            identity, (action, reason) = images.people[images.labels[position]], ACTIONS_AND_REASONS[kind]
            evidence = benchmarks if kind in MATCH_IS_IN_BENCHMARK else images
            table.writerow([
                _image_cell(images.name(position)), _name_cell(identity), action,
                _name_cell(decisions.new_identity(position, identity, images.people)), reason,
                "" if np.isnan(score) else f"{score:.4f}",
                _image_cell(evidence.name(match)) if match >= 0 else "",
            ])  # fmt: skip
    return len(positions)


def read_decisions(file: Path, images: ImageSet, rows_written: int) -> Labelling:
    """Return each image's label under the decisions. An image with no row keeps its own."""
    identities = _Identities(images.people)
    index = StringIndex(len(images), lambda at: image_key(images.name(at)))
    labels, lines, count = images.labels.astype(np.int32), np.zeros(len(images), np.uint32), 0
    unmoved: list[int] = []
    for decision in decision_rows(file):
        count += 1
        has_wrong_label = decision.new_identity.strip() and decision.reason in ("duplicate", "overlap")
        if has_wrong_label and decision.action == "keep":
            unmoved.append(decision.line)
        try:
            position = min(_positions(decision, images, index, identities), key=lines.__getitem__)
            label = _label(decision, int(images.labels[position]), identities)
            if lines[position] and labels[position] != label:
                raise ValueError(f"line {lines[position]} decides otherwise about this image. Keep one")
        except ValueError as error:
            raise InputError(f"{file}, line {decision.line}: {error}.") from None
        labels[position], lines[position] = label, decision.line
    if count + 1 == SPREADSHEET_ROWS <= rows_written:
        raise InputError(
            f"{file}: has {SPREADSHEET_ROWS:,} rows, all that a spreadsheet holds, and was written with "
            f"{rows_written + 1:,}. Delete it, run the same command for a new one, and edit that as text."
        )
    if unmoved:
        log.warning(
            "%s: %d rows, such as line %d, keep an image under a label that was found to be wrong. "
            "Write relabel to keep it under its new_identity.", file, len(unmoved), unmoved[0],
        )  # fmt: skip
    if new := [name for name in identities.names[len(images.people) :] if not SEPARATED_NAME.search(name)]:
        log.warning(
            "%s: makes %d new identities, such as %r. Check that none is mistyped.", file, len(new), new[0]
        )
    return Labelling(labels, identities.names)


def _positions(row: DecisionRow, images: ImageSet, index: StringIndex, people: "_Identities") -> list[int]:
    """Return the positions of the images that a row can mean."""
    found = index.find(row.image)
    if len(found) > 1:  # a list gave `align` one photo twice
        own = people.known(row.identity)
        found = [at for at in found if images.labels[at] == own]
    if not found:
        example = image_key(images.name(0))
        raise ValueError(f"{images.path} has no image {row.image!r}. Its names look like {example!r}")
    return found


def _label(decision: DecisionRow, own: int, identities: "_Identities") -> int:
    if decision.action == "relabel":
        if not decision.new_identity.strip():
            raise ValueError("relabel needs a name in new_identity")
        return identities.label(decision.new_identity)
    if decision.action not in ("keep", "drop"):
        raise ValueError(f"the action is {decision.action!r}. Write drop, relabel or keep")
    return DROP if decision.action == "drop" else own


def decision_rows(file: Path) -> Iterator[DecisionRow]:
    """Yield the rows below the title row, in which the separator is the one that parts the titles."""
    for separator in SEPARATORS:
        split, remedy = partial(_cells, separator), "Save it as CSV in UTF-8."
        rows = Table.read(file, lambda row: not _columns(row), split, comments=False, remedy=remedy).rows
        if (title := next(rows, None)) and (columns := _columns(title)):
            for line, cells in rows:
                image, identity, action, new, reason, _, match = (
                    cells[at] if 0 <= at < len(cells) else "" for at in columns.values()
                )
                yield DecisionRow(
                    line, _image_key(image), identity, action.strip().lower(), new, reason.strip().lower(),
                    _image_key(match), cells, columns, separator,
                )  # fmt: skip
            return
    raise InputError(f"{file}: has no title row with the columns {', '.join(NEEDED)}. Put it back.")


def _columns(title: Row) -> dict[str, int]:
    """Return where a title row has each column, or nothing if it lacks a needed one."""
    names = [cell.strip().lower().replace(" ", "_") for cell in title.cells]
    columns = {name: names.index(name) if name in names else -1 for name in COLUMNS}
    return columns if set(NEEDED) <= set(names) else {}


def _cells(separator: str, line: str) -> list[str]:
    """Split a line. Unlike `split_columns`, it leaves a name such as 1.0 as it is."""
    return next(csv.reader([line], delimiter=separator)) if split_columns(line) else []


def _printable(name: str) -> str:
    """Escape a name so that its row stays one line of UTF-8."""
    return name if name.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def _image_cell(name: str) -> str:
    return path_cell(_printable(name))


def _image_key(cell: str) -> str:
    return composed(cell.strip().removeprefix("./"))


def image_key(name: str) -> str:
    """Return an image's name as a `DecisionRow` has it."""
    return _image_key(_image_cell(name))


def name_in(cell: str) -> str:
    """Return the name that a cell stands for."""
    name = cell.strip()
    return name[1:] if name[:1] == "'" and name[1:].startswith(FORMULA_STARTS) else name


def _name_cell(name: str) -> str:
    """Return a name as a cell that no spreadsheet runs as a formula."""
    return "'" * name.lstrip().startswith(FORMULA_STARTS) + _printable(name)


class _Identities:
    """From a name, as a person types it or a spreadsheet changes it, to its label."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._exact = {_name_cell(name): label for label, name in enumerate(names)}
        self._loose: dict[str, list[int]] = {}

    def known(self, cell: str) -> int | None:
        for spelling in cell, cell.strip():  # the first release's sets can have both `anna` and `anna `
            if spelling in self._exact:
                return self._exact[spelling]
        if not self._loose:
            for label, name in enumerate(self.names):
                self._loose.setdefault(_loosely(name), []).append(label)
        labels = self._loose.get(_loosely(cell), [])
        if len(labels) > 1:
            raise ValueError(
                f"{cell!r} could be {self.names[labels[1]]!r} or another identity. Write it exactly"
            )
        return labels[0] if labels else None

    def label(self, cell: str) -> int:
        cell = cell if cell in self._exact else cell.rstrip()
        number = SEPARATED_NAME.search(cell)
        if number and cell not in self._exact and (owner := self.known(cell[: number.start()])) is not None:
            # Loosely, Ann~2 and ann~2 would be one identity.
            cell = _name_cell(self.names[owner] + number[0])
            label = self._exact.get(cell)
        else:
            label = self.known(cell)
        if label is None:
            label = self._exact[cell] = len(self.names)
            self.names.append(name_in(cell))
            self._loose.setdefault(_loosely(cell), []).append(label)
        return label


def _loosely(name: str) -> str:
    """Return what is left of a name in any spelling: spreadsheets turn 007 into 7, and pandas into 7.0."""
    text = _printable(plain_name(name)).lstrip("'").casefold()
    return number[1] if (number := re.fullmatch(r"0*([0-9]+)(?:[.,]0+)?", text)) else text
