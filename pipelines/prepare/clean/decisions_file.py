"""decisions.csv: written for a person to edit in a spreadsheet, and read back as that saves it."""

import csv
import logging
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.formats.aligned import FORMULA_STARTS, path_cell
from ...runtime.errors import InputError
from ...runtime.progress import progress
from ...runtime.rows import SEPARATORS, TITLE_ROWS, composed, plain_name, read_rows, split_columns
from ...runtime.threads import batched
from .decisions import ACTIONS_AND_REASONS, MATCH_IS_IN_BENCHMARK, SEPARATED_NAME, Decisions
from .images import Benchmarks, ImageSet

log = logging.getLogger(__name__)

COLUMNS = "image", "identity", "action", "new_identity", "reason", "score", "match"
NEEDED = COLUMNS[:4]
DROP = -1
ROWS_AT_ONCE = 1 << 16
SPREADSHEET_ROWS = 1 << 20


class Labelling(NamedTuple):
    labels: np.ndarray
    """For each position, an index into `identities`, or `DROP`."""
    identities: list[str]


class _Decision(NamedTuple):
    line: int
    image: str
    identity: str
    action: str
    new_identity: str
    reason: str

    @property
    def is_kept_under_a_wrong_label(self) -> bool:
        return self.action == "keep" and bool(self.new_identity) and self.reason in ("duplicate", "overlap")


def write_decisions(file: Path, decisions: Decisions, images: ImageSet, benchmarks: Benchmarks) -> int:
    """Return the number of rows."""
    positions = np.flatnonzero(decisions.rows["kind"])
    with (
        file.open("w", encoding="utf-8", newline="") as text,
        progress("Writing the decisions", len(positions)) as advance,
    ):
        table = csv.writer(text, lineterminator="\n")
        table.writerow(COLUMNS)
        for position in map(int, positions):
            kind, _, match, score = decisions.rows[position].item()
            identity, (action, reason) = images.identity(position), ACTIONS_AND_REASONS[kind]
            evidence = benchmarks if kind in MATCH_IS_IN_BENCHMARK else images
            table.writerow([
                _image_cell(images.name(position)), _name_cell(identity), action,
                _name_cell(decisions.new_identity(position, identity, images.identities)), reason,
                "" if np.isnan(score) else f"{score:.4f}",
                _image_cell(evidence.name(match)) if match >= 0 else "",
            ])  # fmt: skip
            advance(1)
    return len(positions)


def read_decisions(file: Path, images: ImageSet, rows_written: int) -> Labelling:
    """An image with no row keeps its label."""
    identities, finder = _Identities(images.identities), _Finder(images)
    labels, lines, count = images.labels.astype(np.int32), np.zeros(len(images), np.uint32), 0
    unmoved: list[int] = []
    for batch in batched(_decisions(file), ROWS_AT_ONCE):
        count += len(batch)
        unmoved += (each.line for each in batch if each.is_kept_under_a_wrong_label)
        for decision, candidates in zip(batch, finder.candidates(batch), strict=True):
            try:
                position = finder.position(decision, candidates, identities, lines)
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
    if new := [
        name for name in identities.names[len(images.identities) :] if not SEPARATED_NAME.search(name)
    ]:
        log.warning(
            "%s: makes %d new identities, such as %r. Check that none is mistyped.", file, len(new), new[0]
        )
    return Labelling(labels, identities.names)


def _label(decision: _Decision, own: int, identities: "_Identities") -> int:
    if decision.action == "relabel":
        if not decision.new_identity:
            raise ValueError("relabel needs a name in new_identity")
        return identities.label(decision.new_identity)
    if decision.action not in ("keep", "drop"):
        raise ValueError(f"the action is {decision.action!r}. Write drop, relabel or keep")
    return DROP if decision.action == "drop" else own


def _decisions(file: Path) -> Iterator[_Decision]:
    for separator in SEPARATORS:
        rows = read_rows(file, partial(_cells, separator), "Save it as CSV in UTF-8.")
        for _, title in zip(range(TITLE_ROWS), rows, strict=False):
            names = [cell.lower().replace(" ", "_") for cell in title.cells]
            if set(NEEDED) <= set(names):
                columns = [names.index(name) if name in names else -1 for name in COLUMNS[:5]]
                for line, cells in rows:
                    image, identity, action, new, reason = (
                        cells[at] if 0 <= at < len(cells) else "" for at in columns
                    )
                    yield _Decision(line, _image_key(image), identity, action.lower(), new, reason.lower())
                return
    raise InputError(f"{file}: has no title row with the columns {', '.join(NEEDED)}. Put it back.")


def _cells(separator: str, line: str) -> list[str]:
    """Unlike `split_columns`, it leaves a name such as 1.0 as it is."""
    return (
        [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]
        if split_columns(line)
        else []
    )


def _printable(name: str) -> str:
    """A row stays one line of UTF-8."""
    return name if name.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def _image_cell(name: str) -> str:
    return path_cell(_printable(name))


def _image_key(cell: str) -> str:
    return composed(cell.strip().removeprefix("./"))


def _name_cell(name: str) -> str:
    """A spreadsheet would run some names as formulas."""
    return "'" * name.lstrip().startswith(FORMULA_STARTS) + _printable(name)


class _Finder:
    """From an image's name to its position, by a sorted array of hashes: a dict would take gigabytes."""

    def __init__(self, images: ImageSet) -> None:
        self._images = images
        hashes = np.fromiter((hash(self._key(at)) for at in range(len(images))), np.int64, len(images))
        self._order = hashes.argsort(kind="stable")
        self._hashes = hashes[self._order]

    def candidates(self, decisions: list[_Decision]) -> Iterator[list[int]]:
        hashes = [hash(decision.image) for decision in decisions]
        for start, stop in zip(
            *(self._hashes.searchsorted(hashes, side) for side in ("left", "right")), strict=True
        ):
            yield self._order[start:stop].tolist()

    def position(
        self, decision: _Decision, candidates: list[int], identities: "_Identities", lines: np.ndarray
    ) -> int:
        found = [at for at in candidates if self._key(at) == decision.image]
        if len(found) > 1:  # a list gave `align` one photo twice
            own = identities.known(decision.identity)
            found = [at for at in found if self._images.labels[at] == own]
        if not found:
            raise ValueError(
                f"{self._images.path} has no image {decision.image!r}. Its names look like {self._key(0)!r}"
            )
        return min(found, key=lambda at: lines[at])

    def _key(self, position: int) -> str:
        return _image_key(_image_cell(self._images.name(position)))


class _Identities:
    """From a name, as a person types it or a spreadsheet changes it, to its label."""

    def __init__(self, names: list[str]) -> None:
        self.names = list(names)
        self._exact = {_name_cell(name).strip(): label for label, name in enumerate(names)}
        self._loose: dict[str, list[int]] = {}

    def known(self, cell: str) -> int | None:
        if cell in self._exact:
            return self._exact[cell]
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
        number = SEPARATED_NAME.search(cell)
        if number and cell not in self._exact and (owner := self.known(cell[: number.start()])) is not None:
            # Loosely, Ann~2 and ann~2 would be one identity.
            cell = _name_cell(self.names[owner] + number[0])
            label = self._exact.get(cell)
        else:
            label = self.known(cell)
        if label is None:
            label = self._exact[cell] = len(self.names)
            self.names.append(cell[1:] if cell[0] == "'" and cell[1:].startswith(FORMULA_STARTS) else cell)
            self._loose.setdefault(_loosely(cell), []).append(label)
        return label


def _loosely(name: str) -> str:
    """Spreadsheets turn 007 into 7, and pandas into 7.0."""
    text = _printable(plain_name(name)).lstrip("'").casefold()
    return number[1] if (number := re.fullmatch(r"0*([0-9]+)(?:[.,]0+)?", text)) else text
