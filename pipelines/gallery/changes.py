"""Adding faces to a gallery's contents, and taking people out of them."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..runtime.errors import InputError
from ..runtime.rows import composed
from .store import DIGEST_BYTES, Contents, changing, read_gallery, write_gallery
from .threshold import impostor_scores


class Entry(NamedTuple):
    person: str
    digest: bytes
    embedding: np.ndarray


def photo_digest(photo: bytes) -> bytes:
    return hashlib.sha256(photo).digest()[:DIGEST_BYTES]


def with_faces(gallery: Contents, entries: Sequence[Entry]) -> Contents:
    """A photo that its person has already is not added again."""
    numbers = {name: number for number, name in enumerate(gallery.names)}
    people = [numbers.setdefault(entry.person, len(numbers)) for entry in entries]
    theirs = np.flatnonzero(np.isin(gallery.people, people))
    known = {(int(gallery.people[row]), gallery.digests[row].tobytes()) for row in theirs}
    keys = zip(people, (entry.digest for entry in entries), strict=True)
    new = {key: entry.embedding for key, entry in zip(keys, entries, strict=True) if key not in known}
    if not new:
        return gallery
    digests = np.frombuffer(b"".join(digest for _, digest in new), np.uint8).reshape(-1, DIGEST_BYTES)
    return replace(
        gallery,
        names=list(numbers),
        embeddings=np.concatenate([gallery.embeddings, np.stack(list(new.values()))], dtype=np.float32),
        people=np.concatenate([gallery.people, [person for person, _ in new]], dtype=np.int32),
        digests=np.concatenate([gallery.digests, digests]),
    )


def without(gallery: Contents, people: Collection[str]) -> Contents:
    stays = np.array([name not in people for name in gallery.names], bool)
    if stays.all():
        return gallery
    rows, numbers = stays[gallery.people], stays.cumsum(dtype=np.int32) - 1
    return replace(
        gallery,
        names=[name for name in gallery.names if name not in people],
        embeddings=gallery.embeddings[rows],
        people=numbers[gallery.people[rows]],
        digests=gallery.digests[rows],
    )


def save(folder: Path, gallery: Contents) -> Contents:
    gallery = replace(gallery, impostor_scores=impostor_scores(gallery.embeddings, gallery.people))
    write_gallery(folder, gallery)
    return gallery


def remove_people(folder: Path, people: Iterable[str]) -> Contents:
    """It needs no model. Nobody is removed unless all the names are enrolled."""
    names = set(map(composed, people))
    existing(folder, read_gallery(folder))  # before the lock makes a folder
    with changing(folder):
        gallery = existing(folder, read_gallery(folder))
        if unknown := sorted(names.difference(gallery.names)):
            close = "".join(
                f" Did you mean {name!r}?" for name in get_close_matches(unknown[0], gallery.names, 1)
            )
            raise InputError(f"{folder}: has nobody named {unknown[0]!r}, so nobody was removed.{close}")
        return save(folder, without(gallery, names))


def existing(folder: Path, gallery: Contents | None) -> Contents:
    if gallery is None:
        raise InputError(f"{folder}: there is no such gallery. Make one with `svface enroll`.")
    return gallery
