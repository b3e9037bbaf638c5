"""Lists of images: a path in each row, alone or with its person, or MegaFace's JSON."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...runtime.errors import InputError, explained_read
from ...runtime.rows import (
    COMMENT,
    NO_VALUE,
    SEPARATORS,
    Row,
    Splitter,
    Table,
    bad_row,
    column_names,
    numbers,
    peek,
    read_lines,
    split_cells,
    trimmed,
)
from .image_set import locate
from .images import PHOTO_SUFFIXES, is_photo_name
from .names import plain_name, plain_path
from .nesting import person_of

MAX_JSON_BYTES, JUDGED_ROWS = 1 << 30, 200
PERSON_TITLES = "person", "identity", "label", "class", "subject", "name", "id"
ROUNDED = re.compile(r"\d[.,]?(\d*)E\+(\d{1,3})")
PHOTO_ENDING = f"(?:{'|'.join(map(re.escape, PHOTO_SUFFIXES))})"
THEN_SEPARATOR = re.compile(rf'{PHOTO_ENDING}"? *([{SEPARATORS}])', re.IGNORECASE)
THEN_SPACE = re.compile(rf"{PHOTO_ENDING}(?= )", re.IGNORECASE)


class ListedImage(NamedTuple):
    line: int
    path: str
    person: str = ""
    """The person's name, or empty for nobody."""


class PhotoRow(NamedTuple):
    """A row that names a photo."""

    row: Row
    path_at: int

    @property
    def path(self) -> str:
        return self.row.cells[self.path_at].replace("\\", "/")


def read_image_list(
    file: Path, folder: Path | None = None, *, people: bool = True, depth: int | None = None
) -> Iterator[ListedImage]:
    """Yield a list's rows, whose paths start from `folder`, or else beside the list.

    The person of a bare path is its folder, or its first `depth` folders. Without `people`, whatever stands
    beside the paths is passed over.
    """
    folder = folder or file.parent
    if ".json" in file.name.lower():  # MegaFace's lists end in .json_1000000_1
        rows, is_bare = _json_rows(file, people), False
    else:
        first, lines = peek(read_lines(file), JUDGED_ROWS)
        split = _choose_split([line for _, line in first], folder)
        table = Table.read(file, is_no_photo_row, split, is_photo=is_photo_name, lines=lines)
        table = table._replace(rows=(row for row in table.rows if not _is_commented_out(row, folder)))
        judged, photos = peek(photo_rows(file, table), JUDGED_ROWS)
        top = next((each for each in judged if len(each.row.cells) > 1), None)
        is_bare = top is None
        if people and top:
            rows = _with_people(file, photos, top, _person_column(file, top, table.titles))
        else:
            rows = _only_paths(file, photos, people)
    if people and not is_bare and (depth or 1) > 1:
        raise InputError(
            f"--person-depth: is for folders and bare paths, and {file} names its people. Drop it."
        )
    prefix = os.path.join(os.path.abspath(folder), "")  # noqa: PTH100, PTH118 (a Path for each row is slow)
    for line, listed, person in rows:
        path = path_below(prefix, listed)
        if people and is_bare:
            person = person_of(path, depth) if depth else path.rpartition("/")[0]
        yield ListedImage(line, path, plain_name(person))


def path_below(prefix: str, path: str) -> str:
    """Return a listed path in its plain form, and relative if it lies in the folder `prefix`."""
    return plain_path(os.path.expanduser(path)).removeprefix(prefix)  # noqa: PTH111


def split_at_photo(line: str) -> list[str]:
    """Split a row at the separator that follows its photo's path, since the path can hold any other."""
    line = trimmed(line)
    if found := THEN_SEPARATOR.search(line):
        return split_cells(line, found[1])
    if found := THEN_SPACE.search(line):
        return [line[: found.end()], *split_cells(line[found.end() :])]
    return split_cells(line)


def split_keeping_spaces(line: str) -> list[str]:
    """Split a row that may have nothing but a path, which can hold spaces."""
    text = trimmed(line)
    return [text] if is_photo_name(text) and set(text).isdisjoint(SEPARATORS) else split_at_photo(line)


def is_no_photo_row(row: Row) -> bool:
    """Whether a row can be a title. One that starts with a path is not, even if that lacks its ending."""
    return not any(map(is_photo_name, row.cells)) and "/" not in row.cells[0]


def photo_rows(file: Path, table: Table) -> Iterator[PhotoRow]:
    """Yield a table's rows, of which there must be one at least, and each must name a photo."""
    row = None
    for row in table.rows:
        if (at := next((at for at, cell in enumerate(row.cells) if is_photo_name(cell)), None)) is None:
            raise bad_row(file, row, "a photo's path, with its ending such as .jpg")
        yield PhotoRow(row, at)
    if not row:
        raise InputError(f"{file}: names no photo. Give a list with a path, such as a/1.jpg, in each row.")


def _choose_split(lines: list[str], folder: Path) -> Splitter:
    """Decide whether `King, Ada/1.jpg` or `7 a/1.jpg` is one path, or a person and a path.

    The files decide. If none exists, a row that can only be a path makes them all paths.
    """
    # A row whose person is blank tells nothing. Tabs may also indent all the rows.
    blank = (",", ";") if all(line.startswith("\t") for line in lines if line.strip()) else tuple(SEPARATORS)
    full = (line for line in lines if not line.startswith(blank))
    texts = [text for text in map(trimmed, full) if is_photo_name(text) and not COMMENT.match(text)]
    lacks_separators = any(set(text).isdisjoint(SEPARATORS) for text in texts)
    if any(locate(folder, plain_path(text)) for text in texts):
        return _split_bare
    if any(locate(folder, plain_path(cells[-1])) for cells in map(split_at_photo, texts) if len(cells) > 1):
        return split_at_photo if lacks_separators else split_keeping_spaces
    return _split_bare if lacks_separators else split_keeping_spaces


def _split_bare(line: str) -> list[str]:
    text = trimmed(line)
    return [text] if is_photo_name(text) and "\t" not in text else split_keeping_spaces(line)


def _is_commented_out(row: Row, folder: Path) -> bool:
    """Whether a row starts with # and a photo's path. A folder can be called #1, so the files decide."""
    if not row.cells[0].startswith("#"):
        return False
    path = row.cells[0].replace("\\", "/")
    return bool(
        is_photo_name(path) and not locate(folder, plain_path(path)) and locate(folder, plain_path(path[1:]))
    )


def _only_paths(file: Path, photos: Iterator[PhotoRow], people: bool) -> Iterator[ListedImage]:
    for each in photos:
        if people and len(each.row.cells) > 1:
            expected = f"a path alone, as in the first {JUDGED_ROWS} rows. Put a row with a person first"
            raise bad_row(file, each.row, expected)
        yield ListedImage(each.row.line, each.path)


def _person_column(file: Path, first: PhotoRow, titles: list[Row]) -> int:
    cells, names = first.row.cells, column_names(titles[-1], first.row) if titles else []
    if len(names) == len(cells) > 2:
        named = [names.index(title) for title in PERSON_TITLES if title in names]
        if columns := [at for at in named if at != first.path_at]:
            return columns[0]
    match first.path_at, len(cells):
        case 0 | 1 as path_at, 2:
            return 1 - path_at
        case 2, 3 if numbers(cells[:2]):  # im2rec's .lst
            return 1
        case 1, 3 | 7 | 17 if cells[0].isdecimal():  # insightface's
            return 2
    raise bad_row(
        file,
        first.row,
        "a path and its person. Quote a name with spaces; among more columns, title one `person`",
    )


def _with_people(
    file: Path, photos: Iterator[PhotoRow], first: PhotoRow, person_at: int
) -> Iterator[ListedImage]:
    """Yield the rows, which must all be like `first`, or have only a path, which is nobody's photo."""
    size = len(first.row.cells)
    # In insightface's .lst, only some rows have a box and landmarks.
    sizes = (3, 7, 17) if (first.path_at, person_at) == (1, 2) and size in (3, 7, 17) else (size,)
    for each in photos:
        line, cells = each.row
        if len(cells) == 1:
            yield ListedImage(line, each.path)
            continue
        if each.path_at != first.path_at or len(cells) not in sizes:
            raise bad_row(file, each.row, f"the same cells as in line {first.row.line}, none of them empty")
        if (number := ROUNDED.fullmatch(person := cells[person_at])) and len(number[1]) < int(number[2]):
            raise InputError(
                f"{file}, line {line}: a spreadsheet has rounded the person's number to {person}, "
                "which can merge people. Save the list again from its source, with that column as text."
            )
        yield ListedImage(line, each.path, _name_or_empty(person))


def _name_or_empty(person: str) -> str:
    return "" if person == "-1" or NO_VALUE.fullmatch(person) else person


def _json_rows(file: Path, people: bool) -> Iterator[ListedImage]:
    keys = ["path", "id"] if people else ["path"]
    remedy = f"Give MegaFace's layout, with equally long lists under {' and '.join(keys)}."
    with explained_read(file):
        if file.stat().st_size > MAX_JSON_BYTES:
            raise InputError(f"{file}: is over the limit of {MAX_JSON_BYTES >> 30} GiB. List a path per row.")
        text = file.read_bytes()
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: is not JSON ({error}). {remedy}") from error
    lists = [stored.get(key, ()) if isinstance(stored, dict) else () for key in keys]
    if not all(isinstance(each, list) and each for each in lists) or len(set(map(len, lists))) > 1:
        raise InputError(f"{file}: lacks a list, or its lists differ in length. {remedy}")
    for number, (path, *person) in enumerate(zip(*lists, strict=True), 1):
        yield ListedImage(number, str(path), _name_or_empty("".join(map(str, person))))
