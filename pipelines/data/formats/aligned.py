"""The set that `svface align` writes: RecordIO in parts, and a manifest.

docs/alignment.md describes its layout. Every later release must open what this one writes.
"""

import csv
import os
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from ...runtime.errors import InputError
from ...runtime.files import atomic
from ...runtime.stored import read_stored
from ..photos.folders import MANIFEST
from ..photos.image_set import MISSING, file_stamp
from .index import offsets_of
from .interface import Absent
from .open_file import JoinedFiles
from .rec_index import index_parts
from .record_file import RecordSource
from .recordio import NAMES_FILE

VERSION = 1
PARTS = "parts"
UPDATING = ".updating"  # the next state of the set, while `svface align --update` writes it
SOURCES_FILE, SKIPPED_FILE, SHEET_FILE = "sources.csv", "skipped.csv", "contact-sheet.jpg"
FORMULA_STARTS = tuple("=+-@\t\r")


class AlignedManifest(BaseModel):
    version: int = VERSION
    images: int
    identities: int
    skipped: dict[str, int]
    """The number of skipped photos for each reason."""
    turned: int = 0
    """Photos that lay on their side or upside down."""
    doubtful: int = 0
    """Photos that were taken as they are, and may not be upright."""
    recipe: dict[str, str]
    """The options and files that decided the crops."""
    plan: str
    """A digest of the photos' paths, identities and given landmarks."""
    part_sizes: list[int]


def part_file(folder: Path, part: int) -> Path:
    return folder / PARTS / f"{part:06}.rec"


def whole_parts(folder: Path, manifest: AlignedManifest) -> list[Path]:
    parts = [part_file(folder, part) for part in range(len(manifest.part_sizes))]
    for part, size in zip(parts, manifest.part_sizes, strict=True):
        if not os.access(part, os.R_OK) or part.stat().st_size != size:
            kind = Absent if MISSING in map(file_stamp, parts) else InputError
            raise kind(
                f"{part}: is missing, unreadable or not of its {size:,} bytes. "
                "Copy the set again, or align into a new folder."
            )
    return parts


def read_manifest(folder: Path) -> AlignedManifest:
    if not os.path.lexists(folder / MANIFEST):
        raise InputError(f"{folder}: its alignment has not finished. Run the same `svface align` again.")
    remedy = "Restore it, or align again."
    return read_stored(folder / MANIFEST, "aligned set", VERSION, AlignedManifest.model_validate, remedy)


def path_cell(path: str) -> str:
    """Return a path as a cell that is still that path, and that no spreadsheet runs as a formula."""
    return f"./{path}" if path.startswith(FORMULA_STARTS) else path


def source_paths(folder: Path, crops: int | None = None) -> Iterator[str] | None:
    """Return each crop's photo in the order of the records, or None if the set has no table of them.

    `crops` is the size of a packed set, which has no manifest.
    """
    table = folder / SOURCES_FILE
    if not os.path.lexists(table):
        return None
    # A spreadsheet may have sorted or filtered it, and then names would go to the wrong crops.
    crops, rows = read_manifest(folder).images if crops is None else crops, 0
    for rows, (_, record) in enumerate(table_rows(table, "record"), 1):
        if record != str(rows - 1):
            raise _edited_table(table, f"row {rows + 1} is not of record {rows - 1}")
    if rows != crops:
        raise _edited_table(table, f"it has {rows:,} rows for {crops:,} crops")
    return (path for path, _ in table_rows(table, "record"))


def copy_sources(folder: Path, to: Path, without: Container[int], name: str = SOURCES_FILE) -> None:
    """Copy a set's table to the folder `to` without some rows, and number its records anew."""
    with (folder / name).open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        rows = csv.reader(file)
        kept = (row for record, row in enumerate(filter(None, rows)) if record not in without)
        with new_table(to / name, *(titles := next(rows))) as add:
            for record, row in enumerate(kept):
                add(record if title == "record" else cell for title, cell in zip(titles, row, strict=False))


@contextmanager
def new_table(file: Path, *titles: str) -> Iterator[Callable[[Iterable[object]], object]]:
    """Yield a function that adds a row to a CSV file, which appears once it is complete."""
    with (
        atomic(file) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as text,
    ):
        table = csv.writer(text)
        table.writerow(titles)
        yield table.writerow


def skipped_photos(folder: Path) -> Iterator[tuple[str, ...]]:
    """Yield the path and reason of each skipped photo."""
    return table_rows(folder / SKIPPED_FILE, "reason")


def table_rows(table: Path, *columns: str) -> Iterator[tuple[str, ...]]:
    """Yield the path and the given columns of each row of a set's table, if the set still has that."""
    if not os.path.lexists(table):
        return
    try:
        with table.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            for row in csv.DictReader(file, restval=""):
                yield row["path"].removeprefix("./"), *(row[column] for column in columns)
    except OSError as error:
        raise _edited_table(table, error.strerror or "it cannot be read") from error
    except (KeyError, csv.Error) as error:
        raise _edited_table(table, "its columns differ") from error


def _edited_table(table: Path, cause: str) -> InputError:
    return InputError(f"{table}: is not as svface wrote it ({cause}). Restore it, or move it away.")


class AlignedSet(RecordSource):
    """A set that `svface align` wrote. Its parts are read as one RecordIO file."""

    _file: JoinedFiles

    def __init__(self, path: Path) -> None:
        manifest = read_manifest(path)
        parts = whole_parts(path, manifest)
        super().__init__(path, parts)
        self._file, self._names_file = JoinedFiles(parts, manifest.part_sizes), path / NAMES_FILE
        self._load_index(partial(index_parts, parts, path.name))

    def describe(self, row: int) -> str:
        part, offset = self._file.locate(int(offsets_of(self.index.rows[row])))
        return f"{part} at offset {offset}"
