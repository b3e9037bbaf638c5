"""Every photo of an alignment with its label, in a fixed order. SQLite sorts and joins them on disk."""

import hashlib
import itertools
import logging
import os
import socket
import sqlite3
import struct
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from ..data.images import is_photo_name, walk_images
from ..data.photo_lists import read_landmarks, read_people, warn_of_case
from ..data.recordio import MAX_LABEL
from ..runtime.errors import InputError
from ..runtime.progress import progress
from ..runtime.rows import composed
from .options import AlignOptions

log = logging.getLogger(__name__)

WITNESSES = 32
POINTS = struct.Struct("<10d")

# Paths and names are bytes, since a file's name need not be text.
TABLES = """
PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -32000;
CREATE TEMP TABLE listed (path, key, person, line);
CREATE TEMP TABLE marked (key, points, line);
CREATE TABLE people (label INTEGER PRIMARY KEY, name);
CREATE TABLE witnesses (path);
CREATE TABLE photos (number INTEGER PRIMARY KEY, path, label, points);
"""
ORDERING = """
INSERT INTO people SELECT row_number() OVER (ORDER BY digits(person), person) - 1, person
    FROM (SELECT DISTINCT person FROM listed WHERE length(person));
CREATE INDEX by_name ON people (name);
INSERT INTO photos SELECT row_number() OVER (ORDER BY label, path) - 1, path, label,
        (SELECT points FROM marked WHERE marked.key = once.key)
    FROM (SELECT DISTINCT path, key, person FROM listed) AS once LEFT JOIN people ON name = person;
"""


class Photo(NamedTuple):
    number: int
    path: bytes
    """From the root of the photos."""
    label: int | None
    points: bytes | None


class Plan:
    """A finished plan, which many ranks may read at once."""

    def __init__(self, file: Path) -> None:
        self._db = sqlite3.connect(f"{file.absolute().as_uri()}?immutable=1", uri=True)
        (self.size,) = self._db.execute("SELECT max(number) + 1 FROM photos").fetchone()

    def close(self) -> None:
        self._db.close()

    def photos(self, numbers: range) -> Iterator[Photo]:
        query = "SELECT * FROM photos WHERE number >= ? AND number < ? ORDER BY number"
        return map(Photo._make, self._db.execute(query, (numbers.start, numbers.stop)))

    def names(self) -> Iterator[str]:
        return (os.fsdecode(name) for (name,) in self._db.execute("SELECT name FROM people ORDER BY label"))

    def name(self, label: int) -> str:
        return os.fsdecode(self._db.execute("SELECT name FROM people WHERE label = ?", [label]).fetchone()[0])

    def require_in_reach(self, root: bytes) -> None:
        """Or a lost mount would pass for so many missing photos."""
        paths = [os.path.join(root, path) for (path,) in self._db.execute("SELECT path FROM witnesses")]  # noqa: PTH118
        if not any(map(os.path.lexists, paths)):
            raise InputError(
                f"{os.fsdecode(paths[0])}: was there when the photos were listed, and is not on "
                f"{socket.gethostname()} now. Make the photos reachable, and run the same command again."
            )

    def digest(self) -> str:
        digest = hashlib.sha256()
        for row in self._db.execute("SELECT path, name, points FROM photos LEFT JOIN people USING (label)"):
            digest.update(repr(row).encode())
        return digest.hexdigest()


def root_of(options: AlignOptions) -> Path:
    """The folder that the photos' paths start from."""
    if os.path.isdir(options.photos):  # noqa: PTH112 (Path's can raise)
        if options.images:
            raise InputError(f"--images: is for a list of paths, and {options.photos} is a folder. Drop it.")
        return _absolute(options.photos)
    if not os.path.isfile(options.photos) or is_photo_name(options.photos.name):  # noqa: PTH113
        raise InputError(
            f"{options.photos}: is no folder and no list. Give a folder with a subfolder of photos a "
            "person, or a text file with a path and a person in each row."
        )
    return _absolute(options.images or options.photos.parent)


def write_plan(options: AlignOptions, file: Path) -> None:
    root = root_of(options)
    try:
        # One process writes, and locks are unreliable on network file systems.
        with closing(sqlite3.connect(f"{file.absolute().as_uri()}?nolock=1", uri=True)) as db, db:
            db.create_function("digits", 1, _digits, deterministic=True)
            db.create_function("folded", 1, lambda name: os.fsencode(os.fsdecode(name).lower()))
            db.executescript(TABLES)
            db.executemany("INSERT INTO listed VALUES (?, ?, ?, ?)", _listed(options, root))
            if options.landmarks:
                db.executemany("INSERT INTO marked VALUES (?, ?, ?)", _marked(options.landmarks, root))
            db.execute("CREATE INDEX by_key ON marked (key)")
            _refuse_conflicts(db, "listed", "path", "person", options.photos)
            _refuse_conflicts(db, "marked", "key", "points", options.landmarks)
            db.executescript(ORDERING)
            _check(db, options, root)
    except sqlite3.OperationalError as error:
        raise InputError(
            f"{options.out}: the list of photos cannot be written ({error}). "
            "Check the free space there and in $TMPDIR."
        ) from error


def _absolute(path: Path) -> Path:
    return path.resolve() if ".." in path.parts else path.absolute()


def _digits(name: bytes) -> int:
    """Names that are numbers come first, by value, so that a list's labels 0, 1, 2 ... stay as they are."""
    return len(name) if name.isdigit() else 1 << 30


def _listed(options: AlignOptions, root: Path) -> Iterator[tuple[bytes, bytes, bytes, int]]:
    prefix = os.path.join(root, "")  # noqa: PTH118 (a Path for each of millions of photos is slow)
    if options.photos.is_dir():
        rows = _in_folders(prefix, options.out)
    else:
        rows = ((_below(prefix, row.path), row.person, row.line) for row in read_people(options.photos))
    with progress("Listing photos", None) as advance:
        for path, person, line in rows:
            yield os.fsencode(path), os.fsencode(composed(path)), os.fsencode(person), line
            advance(1)


def _in_folders(prefix: str, out: Path) -> Iterator[tuple[str, str, int]]:
    own = os.path.join(_absolute(out), "")  # noqa: PTH118
    others, example = 0, ""
    for entry in walk_images(prefix, wanted=lambda _: True, ordered=False):
        if entry.path.startswith(own):
            continue
        path = entry.path.removeprefix(prefix)
        if is_photo_name(path):
            yield path, path.partition("/")[0] if "/" in path else "", 0
        else:
            others, example = others + 1, path
    if others:
        log.info(
            "Ignored %s file(s) without the ending of a photo, such as %s.", f"{others:,}", ascii(example)
        )


def _marked(file: Path, root: Path) -> Iterator[tuple[bytes, bytes, int]]:
    prefix = os.path.join(root, "")  # noqa: PTH118
    with progress("Reading landmarks", None) as advance:
        for row in read_landmarks(file):
            yield os.fsencode(composed(_below(prefix, row.path))), POINTS.pack(*row.points), row.line
            advance(1)


def _below(prefix: str, path: str) -> str:
    return os.path.normpath(os.path.expanduser(path)).removeprefix(prefix)  # noqa: PTH111


def _refuse_conflicts(db: sqlite3.Connection, table: str, key: str, value: str, file: Path | None) -> None:
    query = (
        f"SELECT {key}, min(line), max(line) FROM {table} GROUP BY {key} HAVING min({value}) < max({value})"
    )
    if conflict := db.execute(query).fetchone():
        path, first, last = conflict
        raise InputError(
            f"{file}, lines {first} and {last}: {os.fsdecode(path)} is listed more than once, and not with "
            f"the same {value}. Keep one of the rows."
        )


def _check(db: sqlite3.Connection, options: AlignOptions, root: Path) -> None:
    (people,) = db.execute("SELECT count(*) FROM people").fetchone()
    if not people:
        raise InputError(
            f"{options.photos}: holds no photo of any person. Give a folder with a subfolder a person."
        )
    if people > MAX_LABEL:
        raise InputError(
            f"{options.photos}: has {people:,} people, and a RecordIO label holds {MAX_LABEL:,} (2^24). "
            "Align them as several sets, and list those in data.train."
        )
    twins = "SELECT min(name), max(name) FROM people GROUP BY folded(name) HAVING count(*) > 1"
    if not options.photos.is_dir() and (names := db.execute(twins).fetchone()):
        warn_of_case(options.photos, *map(os.fsdecode, names))
    if options.landmarks and not db.execute("SELECT 1 FROM photos WHERE points NOT NULL").fetchone():
        theirs, ours = (
            os.fsdecode(db.execute(f"SELECT key FROM {t}").fetchone()[0]) for t in ("marked", "listed")
        )
        raise InputError(
            f"{options.landmarks}: names none of the photos. It has paths such as {theirs}, and the photos "
            f"such as {ours}. Write them from {root}."
        )
    paths = db.execute("SELECT path FROM photos")
    existing = (row for row in paths if os.path.lexists(root / os.fsdecode(row[0])))
    if not (witnesses := list(itertools.islice(existing, WITNESSES))):
        (path,) = db.execute("SELECT path FROM photos").fetchone()
        raise InputError(
            f"{options.photos}: none of its photos exists, such as {root / os.fsdecode(path)}. "
            "Set --images to the folder that its paths start from."
        )
    db.executemany("INSERT INTO witnesses VALUES (?)", witnesses)
