"""Adding faces to a gallery's contents, and taking people out of them."""

import hashlib
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.forgotten import FORGOTTEN, read_forgotten
from ...data.photos.names import plain_name
from ...runtime.errors import InputError
from ..extraction import examples
from ..passes import discard_work_on
from ..space import share_space
from .misfiled import misfiled
from .store import DIGEST_BYTES, Contents, Writer, changing, read_gallery, write_gallery
from .threshold import impostor_scores, most_for_strangers

log = logging.getLogger(__name__)


class Entry(NamedTuple):
    """A face that is to be enrolled."""

    person: str
    digest: bytes
    embedding: np.ndarray
    name: str = ""
    """The photo's, for messages."""
    contested: bool = False
    """The photo has another face that is nearly as prominent."""
    photo: str = ""
    """As in `Contents.photos`."""


def photo_digest(pixels: np.ndarray) -> bytes:
    return hashlib.sha256(pixels.tobytes()).digest()[:DIGEST_BYTES]


def unerased(folder: Path, entries: Sequence[Entry]) -> tuple[list[Entry], list[str]]:
    """Return the entries whose person and pixels were not erased from the gallery, and name the rest."""
    forgotten, kept, erased = read_forgotten(folder), [], []
    for entry in entries:
        if forgotten.has_person(entry.person) or forgotten.has_file(entry.digest):
            erased.append(f"{entry.name}: `svface forget` has erased it or its person ({FORGOTTEN})")
        else:
            kept.append(entry)
    return kept, erased


def fitting(gallery: Contents, entries: Sequence[Entry]) -> tuple[list[Entry], list[str]]:
    """Return the entries that fit their person's other faces, also those in `gallery`, and name the rest."""
    given, enrolled, refused = defaultdict(list), defaultdict(list), set[int]()
    for at, entry in enumerate(entries):
        given[entry.person].append(at)
    wanted = [number for number, name in enumerate(gallery.names) if name in given]
    for row in np.flatnonzero(np.isin(gallery.people, wanted)):
        enrolled[gallery.names[gallery.people[row]]].append(gallery.embeddings[row])
    for person, places in given.items():
        rows = np.stack([entries[at].embedding for at in places] + enrolled[person])
        contested = np.array([entries[at].contested for at in places] + [False] * len(enrolled[person]))
        refused.update(itertools.compress(places, misfiled(rows, contested)))

    def cause(entry: Entry) -> str:
        if entry.contested:
            return f"it shows several faces, and no other photo confirms the main one as {entry.person!r}"
        return f"it does not match the other faces of {entry.person!r}"

    kept = [entry for at, entry in enumerate(entries) if at not in refused]
    return kept, [f"{entries[at].name}: {cause(entries[at])}" for at in sorted(refused)]


def unshared(gallery: Contents, entries: Sequence[Entry]) -> tuple[list[Entry], list[str]]:
    """Return the entries whose photo no other person has, here or in `gallery`, and name the rest.

    Two names with one photo would tie in every search for that face.
    """
    owners = defaultdict(set)
    for entry in entries:
        owners[entry.digest].add(entry.person)
    given = np.frombuffer(b"".join(owners), np.uint8).reshape(-1, DIGEST_BYTES)
    enrolled = set()
    for row in np.flatnonzero(np.isin(_keys(gallery.digests), _keys(given))):
        digest, person = gallery.digests[row].tobytes(), gallery.names[gallery.people[row]]
        owners[digest].add(person)
        enrolled.add((digest, person))
    kept, shared = [], []
    for entry in entries:
        if (others := owners[entry.digest] - {entry.person}) and (entry.digest, entry.person) not in enrolled:
            shared.append(f"{entry.name}: the same photo is filed under {min(others)!r} too")
        else:
            kept.append(entry)
    return kept, shared


def _keys(digests: np.ndarray) -> np.ndarray:
    """Return the start of each digest as a number, which is quick to sort."""
    return np.ascontiguousarray(digests).view(np.uint64)[:, 0]


def with_faces(gallery: Contents, entries: Sequence[Entry], writer: Writer) -> Contents:
    """Return the contents with these faces added. A photo that its person has only gets its new path."""
    numbers = {name: number for number, name in enumerate(gallery.names)}
    people = [numbers.setdefault(entry.person, len(numbers)) for entry in entries]
    theirs = np.flatnonzero(np.isin(gallery.people, people)).tolist()
    known = {(int(gallery.people[row]), gallery.digests[row].tobytes()): row for row in theirs}
    given = {(person, entry.digest): entry for person, entry in zip(people, entries, strict=True)}
    seen = {known[key]: entry.photo for key, entry in given.items() if key in known and entry.photo}
    if any(gallery.photos[row] != photo for row, photo in seen.items()):
        gallery = replace(gallery, photos=[seen.get(row, photo) for row, photo in enumerate(gallery.photos)])
    if not (new := {key: entry for key, entry in given.items() if key not in known}):
        return gallery
    digests = np.frombuffer(b"".join(digest for _, digest in new), np.uint8).reshape(-1, DIGEST_BYTES)
    rows = np.stack([entry.embedding for entry in new.values()])
    alike = (at for at, other in enumerate(gallery.writers) if _is_same(writer, other))
    number = next(alike, len(gallery.writers))
    arrived = {(entry.person, entry.digest.hex()) for entry in new.values()}
    return replace(
        gallery,
        writers=gallery.writers + [writer] * (number == len(gallery.writers)),
        written_by=np.concatenate([gallery.written_by, [number] * len(new)], dtype=np.int32),
        names=list(numbers),
        embeddings=np.concatenate([gallery.embeddings, rows], dtype=np.float32),
        people=np.concatenate([gallery.people, [person for person, _ in new]], dtype=np.int32),
        digests=np.concatenate([gallery.digests, digests]),
        photos=gallery.photos + [entry.photo for entry in new.values()],
        waiting=[face for face in gallery.waiting if (face.person, face.digest) not in arrived],
    )


def _is_same(first: Writer, second: Writer) -> bool:
    return first[1:] == second[1:] and share_space(first.spaces[:1], second.spaces[:1])


def without(gallery: Contents, people: Collection[str]) -> Contents:
    """Return the contents without any face of these people."""
    enrolled = np.array([name in people for name in gallery.names], bool)[gallery.people]
    return without_faces(gallery, [*enrolled.tolist(), *(face.person in people for face in gallery.waiting)])


def without_faces(gallery: Contents, leaves: Sequence[bool]) -> Contents:
    """Return the contents without the faces that `leaves` marks, in the order of `Contents.origins`.

    A person's name goes with their last face.
    """
    if not any(leaves):
        return gallery
    rows, waiting = np.split(~np.array(leaves, bool), [len(gallery.people)])
    names, people = np.unique(gallery.people[rows], return_inverse=True)
    writers, written_by = np.unique(gallery.written_by[rows], return_inverse=True)
    return replace(
        gallery,
        writers=[gallery.writers[number] for number in writers],
        written_by=written_by.astype(np.int32),
        names=[gallery.names[number] for number in names.tolist()],
        embeddings=gallery.embeddings[rows],
        people=people.astype(np.int32),
        digests=gallery.digests[rows],
        photos=list(itertools.compress(gallery.photos, rows)),
        waiting=list(itertools.compress(gallery.waiting, waiting)),
    )


def save(folder: Path, gallery: Contents) -> Contents:
    """Write the contents with fresh impostor scores, and return them. The caller holds `changing`."""
    scores, pairs = impostor_scores(gallery.embeddings, gallery.people)
    write_gallery(folder, gallery := replace(gallery, impostor_scores=scores))
    _warn_of_doubles(gallery, pairs[scores > most_for_strangers(gallery)])
    return gallery


def _warn_of_doubles(gallery: Contents, alike: np.ndarray) -> None:
    """Warn of the pairs of people in `alike`, and of those who share a photo, which a sample can miss."""
    keys = _keys(gallery.digests)
    order = keys.argsort()
    neighbours = np.column_stack([order[:-1], order[1:]])
    sharing = gallery.people[neighbours[np.equal(*keys[neighbours.T])]]
    if pairs := np.unique(np.sort(np.concatenate([alike, sharing])), axis=0).tolist():
        log.warning(
            "%d pair(s) of names share a photo, or are too alike for two people: %s. They cannot be told "
            "apart, and they raise the gallery's own threshold. If a pair is one person, remove one name.",
            len(pairs), examples([f"{gallery.names[a]!r} and {gallery.names[b]!r}" for a, b in pairs]),
        )  # fmt: skip


def remove_people(folder: Path, people: Iterable[str]) -> tuple[Contents, Contents]:
    """Remove people from a gallery, without a model. Nobody is removed unless all of them are enrolled."""
    names = set(map(plain_name, people))

    def without_them(gallery: Contents) -> Contents:
        if unknown := sorted(names - (known := gallery.everybody())):
            hint = did_you_mean(unknown[0], known)
            raise InputError(f"{folder}: has nobody named {unknown[0]!r}, so nobody was removed.{hint}")
        return without(gallery, names)

    return shrink(folder, without_them)


def shrink(folder: Path, smaller: Callable[[Contents], Contents]) -> tuple[Contents, Contents]:
    """Take faces out of a gallery and its unfinished commands' caches. Return it before and after."""
    existing(folder, read_gallery(folder))  # before the lock makes a folder
    with changing(folder):
        after = save(folder, smaller(before := existing(folder, read_gallery(folder))))
    discard_work_on(folder)
    return before, after


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the most similar name, if there is one."""
    return "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, known, 1))


def existing(folder: Path, gallery: Contents | None) -> Contents:
    if gallery is None:
        raise InputError(f"{folder}: there is no such gallery. Make one with `svface enroll`.")
    return gallery
