"""Every photo of an alignment with its label, in a fixed order. SQLite sorts and joins them on disk."""

import hashlib
import itertools
import os
import shutil
import sqlite3
import struct
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from ...data.formats.recordio import MAX_LABEL
from ...data.photos.image_lists import path_below
from ...data.photos.image_set import ImageSet
from ...data.photos.landmark_lists import read_landmarks
from ...data.photos.listing import located
from ...data.photos.names import composed
from ...runtime.errors import InputError
from ...runtime.files import atomic
from ...runtime.progress import tracked, working
from .outcomes import Photo
from .storage import PhotoStorage

POINTS = struct.Struct("<10d")

# Paths and names are bytes, since a file's name need not be text.
TABLES = """
CREATE TEMP TABLE listed (path, key, person);
CREATE TEMP TABLE marked (key, points, line);
CREATE TABLE people (label INTEGER PRIMARY KEY, name);
CREATE TABLE photos (number INTEGER PRIMARY KEY, path, label, points);
"""
ORDERING = """
INSERT INTO people SELECT row_number() OVER (ORDER BY digits(person), person) - 1, person
    FROM (SELECT DISTINCT person FROM listed WHERE length(person));
CREATE INDEX by_name ON people (name);
INSERT INTO photos SELECT row_number() OVER (ORDER BY label, path) - 1, path, label,
        (SELECT points FROM marked WHERE marked.key = listed.key)
    FROM listed LEFT JOIN people ON name = person;
"""


class AlignmentPlan:
    """A finished plan, which many ranks may read at once."""

    def __init__(self, file: Path) -> None:
        self.file, self._db = file, _readable(file)
        (self.size,) = self._db.execute("SELECT max(number) + 1 FROM photos").fetchone()

    def close(self) -> None:
        self._db.close()

    def photos(self, numbers: range) -> Iterator[Photo]:
        query = "SELECT *, number NOT IN missing FROM photos WHERE number >= ? AND number < ? ORDER BY number"
        return map(Photo._make, self._db.execute(query, (numbers.start, numbers.stop)))

    def names(self) -> Iterator[str]:
        return (os.fsdecode(name) for (name,) in self._db.execute("SELECT name FROM people ORDER BY label"))

    def name(self, label: int) -> str:
        return os.fsdecode(self._db.execute("SELECT name FROM people WHERE label = ?", [label]).fetchone()[0])

    def path(self, number: int) -> bytes:
        return self._db.execute("SELECT path FROM photos WHERE number = ?", [number]).fetchone()[0]

    def digest(self) -> str:
        digest = hashlib.sha256()
        for row in self._db.execute("SELECT path, name, points FROM photos LEFT JOIN people USING (label)"):
            digest.update(repr(row).encode())
        return digest.hexdigest()


def write_plan(storage: PhotoStorage, file: Path, *, as_first_release: bool = False) -> None:
    """List the photos, and store them in the order of their people and paths."""
    options, root, images = storage.options, storage.root, storage.list(as_first_release=as_first_release)
    if len(images.people) > MAX_LABEL:
        raise InputError(
            f"{options.photos}: has {len(images.people):,} identities, and a RecordIO label holds "
            f"{MAX_LABEL:,} (2^24). Align them as several sets, and list those in data.train."
        )
    with _writable(file, options.out) as db:
        db.create_function("digits", 1, _digits, deterministic=True)
        db.executescript(TABLES)
        if options.landmarks:
            db.executemany("INSERT INTO marked VALUES (?, ?, ?)", _marked(options.landmarks, root))
        with working("Sorting the photos"):
            db.executemany("INSERT INTO listed VALUES (?, ?, ?)", _listed(images))
            db.execute("CREATE INDEX by_key ON marked (key)")
            db.executescript(ORDERING)
        if options.landmarks:
            _check_landmarks(db, options.landmarks, root)
        _note_missing(db, images)


@contextmanager
def temporary_plan(storage: PhotoStorage, *, as_first_release: bool = False) -> Iterator[AlignmentPlan]:
    """Yield the plan of the photos as they are now."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "plan")
        write_plan(storage, file, as_first_release=as_first_release)
        with closing(AlignmentPlan(file)) as plan:
            yield plan


def upgrade_plan(storage: PhotoStorage, file: Path) -> None:
    """Add which photos are missing to a plan of the first release, which does not say."""
    with closing(_readable(file)) as db:
        if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'missing'").fetchone():
            return
    images = storage.list(as_first_release=True)
    with atomic(file) as draft, _writable(shutil.copyfile(file, draft), storage.options.out) as db:
        _note_missing(db, images)


def _readable(file: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{file.absolute().as_uri()}?immutable=1", uri=True)


@contextmanager
def _writable(file: Path, out: Path) -> Iterator[sqlite3.Connection]:
    try:
        # One process writes, and locks are unreliable on network file systems.
        with closing(sqlite3.connect(f"{file.absolute().as_uri()}?nolock=1", uri=True)) as db, db:
            db.executescript(
                "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -32000;"
            )
            yield db
    except sqlite3.OperationalError as error:
        raise InputError(
            f"{out}: the list of photos cannot be written ({error}). "
            "Check the free space there and in $TMPDIR."
        ) from error


def _digits(name: bytes) -> int:
    """Return a sort key by which numbers come first and by value, so labels 0, 1, 2 ... stay as they are."""
    return len(name) if name.isdigit() else 1 << 30


def _listed(images: ImageSet) -> Iterator[tuple[bytes, ...]]:
    people = (images.people[label] if label >= 0 else "" for label in images.labels)
    labelled = zip(images.names(), people, strict=True)
    for path, person in itertools.chain(labelled, ((path, "") for path in images.without_person)):
        yield tuple(map(os.fsencode, (path, composed(path), person)))


def _marked(file: Path, root: Path) -> Iterator[tuple[bytes, bytes, int]]:
    below = partial(path_below, os.path.join(os.path.abspath(root), ""))  # noqa: PTH100, PTH118
    rows = tracked(read_landmarks(file), "Reading landmarks")
    for row, path in located(root, rows, lambda row: below(row.path)):
        yield os.fsencode(composed(path or below(row.path))), POINTS.pack(*row.points), row.line


def _check_landmarks(db: sqlite3.Connection, file: Path, root: Path) -> None:
    conflicts = "SELECT key, min(line), max(line) FROM marked GROUP BY key HAVING min(points) < max(points)"
    if conflict := db.execute(conflicts).fetchone():
        path, first, last = conflict
        raise InputError(
            f"{file}, lines {first} and {last}: {os.fsdecode(path)} is listed more than once, and not with "
            "the same points. Keep one of the rows."
        )
    if not db.execute("SELECT 1 FROM photos WHERE points NOT NULL").fetchone():
        theirs, ours = (
            os.fsdecode(db.execute(f"SELECT key FROM {t}").fetchone()[0]) for t in ("marked", "listed")
        )
        raise InputError(
            f"{file}: names none of the photos. It has paths such as {theirs}, and the photos such as "
            f"{ours}. Write them relative to {root}."
        )


def _note_missing(db: sqlite3.Connection, images: ImageSet) -> None:
    db.executescript("CREATE TABLE missing (number INTEGER PRIMARY KEY); CREATE TEMP TABLE absent (path)")
    db.executemany(
        "INSERT INTO absent VALUES (?)", ([os.fsencode(images.store.name(row))] for row in images.missing)
    )
    db.execute("INSERT INTO missing SELECT number FROM photos WHERE path IN absent")
