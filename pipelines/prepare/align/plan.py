"""Every photo of an alignment with its label, in a fixed order. SQLite sorts and joins them on disk."""

import hashlib
import logging
import os
import shutil
import sqlite3
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from ...data.formats.aligned import SHEET_FILE, is_aligned_set
from ...data.formats.recordio import MAX_LABEL
from ...data.photos.dead_links import DeadLinks, is_dead_link
from ...data.photos.images import is_photo_name, walk_images
from ...data.photos.left_out import LeftOut
from ...data.photos.nesting import Nesting, person_of
from ...data.photos.photo_lists import read_landmarks, read_people, warn_of_case
from ...runtime.errors import InputError
from ...runtime.files import atomic
from ...runtime.outages import StorageUnavailable
from ...runtime.progress import progress
from ...runtime.rows import composed
from ...runtime.threads import batched, in_order
from .options import AlignOptions
from .storage import Files, Records, Storage, absolute

log = logging.getLogger(__name__)

CHECKING_THREADS, PATHS_PER_CHECK = 32, 256  # threads hide the storage's latency
IF_AWAY = "If their storage is away, align into a new folder once it is back."
IF_GONE = "add --skip-missing"
POINTS = struct.Struct("<10d")

# Paths and names are bytes, since a file's name need not be text.
TABLES = """
CREATE TEMP TABLE listed (path, key, person, line);
CREATE TEMP TABLE marked (key, points, line);
CREATE TABLE people (label INTEGER PRIMARY KEY, name);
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
    """Relative to the root of the photos."""
    label: int | None
    points: bytes | None
    was_there: bool
    """Whether it existed when the photos were listed. If so, its absence later is an outage."""


class Plan:
    """A finished plan, which many ranks may read at once."""

    def __init__(self, file: Path) -> None:
        self._db = _readable(file)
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


def write_plan(options: AlignOptions, storage: Storage, file: Path) -> None:
    root = storage.root if isinstance(storage, Files) else options.photos
    with _writable(file, options.out) as db:
        db.create_function("digits", 1, _digits, deterministic=True)
        db.create_function("folded", 1, lambda name: os.fsencode(os.fsdecode(name).lower()))
        db.executescript(TABLES)
        db.executemany("INSERT INTO listed VALUES (?, ?, ?, ?)", _listed(options, storage))
        if options.landmarks:
            db.executemany("INSERT INTO marked VALUES (?, ?, ?)", _marked(options.landmarks, root))
        db.execute("CREATE INDEX by_key ON marked (key)")
        _refuse_conflicts(db, "listed", "path", "person", options.photos)
        _refuse_conflicts(db, "marked", "key", "points", options.landmarks)
        db.executescript(ORDERING)
        _check(db, options, root)
        if absent := _note_missing(db, options, storage):
            raise InputError(
                f"{options.photos}: none of its photos exists, such as {absent}. "
                "Set --images to the folder that its paths start from."
            )


def upgrade_plan(options: AlignOptions, storage: Storage, file: Path) -> None:
    """The first release's plans do not say which photos were missing."""
    with closing(_readable(file)) as db:
        if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'missing'").fetchone():
            return
    with atomic(file) as draft, _writable(shutil.copyfile(file, draft), options.out) as db:
        if absent := _note_missing(db, options, storage):
            raise StorageUnavailable(f"{absent}: is out of reach, like all the other photos")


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
    """Names that are numbers come first, by value, so that a list's labels 0, 1, 2 ... stay as they are."""
    return len(name) if name.isdigit() else 1 << 30


def _listed(options: AlignOptions, storage: Storage) -> Iterator[tuple[bytes, bytes, bytes, int]]:
    rows: Iterator[tuple[str, str, int]]
    if isinstance(storage, Records):
        rows = ((path, person, 0) for path, person in storage.listed())
    elif options.photos.is_dir():
        rows = _in_folders(options, storage.root)
    else:
        prefix = os.path.join(storage.root, "")  # noqa: PTH118
        rows = ((_below(prefix, row.path), row.person, row.line) for row in read_people(options.photos))
    with progress("Listing photos", None) as advance:
        for path, person, line in rows:
            yield os.fsencode(path), os.fsencode(composed(path)), os.fsencode(person), line
            advance(1)


def _in_folders(options: AlignOptions, root: Path) -> Iterator[tuple[str, str, int]]:
    prefix, own = (os.path.join(each, "") for each in (root, absolute(options.out)))  # noqa: PTH118
    left_out, nesting = LeftOut(), Nesting(options.photos, options.person_depth)
    dead_links, people, last = DeadLinks(remedy=IF_GONE), 0, ""
    for entry in walk_images(prefix, wanted=lambda _: True, ordered=False):
        if entry.path.startswith(own):
            continue
        path = entry.path.removeprefix(prefix)
        if entry.name == SHEET_FILE and is_aligned_set(Path(entry.path).parent):
            log.warning("%s: left out the aligned set %s", options.photos, Path(path).parent)
        elif is_photo_name(path):
            nesting.add(path)
            person = person_of(path, options.person_depth)
            people, last = people + (person != last), person
            yield path, person, 0
        elif is_dead_link(entry):
            dead_links.add_other(entry.path, path)
        else:
            left_out.add(path)
    if not options.skip_missing and (lost := dead_links.lost_volume(people, images=0)):
        raise StorageUnavailable(f"{options.photos}: {lost}")
    if note := dead_links.note():
        log.warning("%s: %s. %s", options.photos, note, IF_AWAY)
    for note in filter(None, [*left_out.notes(), nesting.warning()]):
        log.warning("%s: %s", options.photos, note)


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
        remedy = "Lower --person-depth" if options.person_depth > 1 else "Give one folder per identity"
        raise InputError(f"{options.photos}: holds no photo of any identity. {remedy}.")
    if people > MAX_LABEL:
        raise InputError(
            f"{options.photos}: has {people:,} identities, and a RecordIO label holds {MAX_LABEL:,} (2^24). "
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
            f"such as {ours}. Write them relative to {root}."
        )


def _note_missing(db: sqlite3.Connection, options: AlignOptions, storage: Storage) -> str | None:
    """Stores and counts the photos that do not exist. If that is all of them, returns the first."""
    db.execute("CREATE TABLE missing (number INTEGER PRIMARY KEY)")
    if isinstance(storage, Records):
        return None
    is_list = not options.photos.is_dir()

    def is_missing(path: bytes) -> bool:
        """A folder's listing has just shown the file, so only a link's target can have been missing then."""
        return (is_list or os.path.islink(path)) and not os.path.exists(path)  # noqa: PTH110, PTH114

    def missing_among(rows: list[tuple[int, bytes]]) -> list[tuple[int]]:
        return [(number,) for number, path in rows if is_missing(storage.full_path(path))]

    (total,) = db.execute("SELECT count(*) FROM photos").fetchone()
    photos = batched(db.execute("SELECT number, path FROM photos"), PATHS_PER_CHECK)
    with progress("Looking for the photos", total) as advance:
        for numbers in in_order(missing_among, photos, CHECKING_THREADS):
            db.executemany("INSERT INTO missing VALUES (?)", numbers)
            advance(PATHS_PER_CHECK)
    count, path = db.execute("SELECT count(*), min(path) FROM missing JOIN photos USING (number)").fetchone()
    example = path and os.fsdecode(storage.full_path(path))
    if not options.skip_missing and not (is_list and count == total):  # that is a wrong --images
        dead_links = DeadLinks("paths" if is_list else "links", IF_GONE)
        for (each,) in db.execute("SELECT path FROM missing JOIN photos USING (number)"):
            dead_links.add_image(os.fsdecode(storage.full_path(each)))
        if lost := dead_links.lost_volume(people=0, images=total):
            raise StorageUnavailable(f"{options.photos}: {lost}")
    if 0 < count < total:
        log.warning(
            "%s of the %s photos do not exist, such as %s. %s", f"{count:,}", f"{total:,}", example, IF_AWAY
        )
    return example if count == total else None
