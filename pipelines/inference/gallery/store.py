"""A gallery on disk: a folder with one file, which each change replaces as a whole.

docs/galleries.md describes the format. Every later release must open what this one writes.
"""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ...data.forgotten import FORGOTTEN
from ...models.files.thresholds import ALIGNED
from ...runtime.errors import InputError
from ...runtime.files import DRAFT, atomic, drafts_of, make_folder, remove_drafts, writing
from ...runtime.lock import require_own_lock
from ...runtime.permissions import Sources
from ...runtime.stored import refuse_newer

VERSION_KEY, VERSION = "svface_gallery_format", 3
FILE, LOCK = "gallery.safetensors", ".lock"
DIGEST_BYTES, LOCK_SECONDS = 16, 600


class Writer(NamedTuple):
    """How some of a gallery's faces were embedded."""

    spaces: np.ndarray
    """The model's signature, then those of the models that it comes from."""
    flip: bool | None = None
    """None for the faces of a gallery of format 1, which did not record it."""
    detector: str = ALIGNED


class Origin(NamedTuple):
    """A face without its embedding: what it takes to embed it again."""

    person: str
    digest: str
    """Of its photo's pixels, in hexadecimal."""
    photo: str
    """As in `Contents.photos`."""
    is_crop: bool


@dataclass(frozen=True)
class Contents:
    """All that a gallery's file holds."""

    names: list[str]
    embeddings: np.ndarray
    """A unit row for each face."""
    people: np.ndarray
    """Each face's index into `names`."""
    digests: np.ndarray
    """A digest of each face's photo, by which the gallery knows that photo again."""
    impostor_scores: np.ndarray
    """For a sample of the faces, the best score with anybody else, in descending order."""
    writers: list[Writer]
    written_by: np.ndarray
    """Each face's index into `writers`."""
    photos: list[str]
    """Each face's photo: an absolute path, SET//IMAGE for a record of a data set, or "" if it is unknown."""
    waiting: list[Origin] = field(default_factory=list)
    """The faces that a rebuild could not carry over. No search sees them, and the next one tries again."""

    @classmethod
    def empty(cls, dim: int) -> Self:
        faces, digests = np.empty((0, dim), np.float32), np.empty((0, DIGEST_BYTES), np.uint8)
        indices = np.empty(0, np.int32)
        return cls([], faces, indices, digests, np.empty(0, np.float32), [], indices, [])

    def origins(self) -> list[Origin]:
        """Return the origin of each enrolled face, and then those that are waiting."""
        are_crops = [writer.detector == ALIGNED for writer in self.writers]
        columns = self.people.tolist(), self.digests, self.photos, self.written_by.tolist()
        return [
            Origin(self.names[person], digest.tobytes().hex(), photo, are_crops[writer])
            for person, digest, photo, writer in zip(*columns, strict=True)
        ] + self.waiting

    def everybody(self) -> set[str]:
        """Return the names of all who have a face, enrolled or waiting."""
        return {*self.names, *(face.person for face in self.waiting)}


def read_gallery(folder: Path) -> Contents | None:
    """Return a gallery of any format, or None if nobody has been enrolled there yet."""
    if not os.path.lexists(file := folder / FILE):
        _require_unused(folder)
        return None
    try:
        with safe_open(file, "numpy") as opened:
            metadata = opened.metadata()
            refuse_newer(folder, "gallery", metadata[VERSION_KEY], VERSION)
            arrays = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118 (no dict)
        if metadata["crc32"] != _checksum(arrays):
            raise ValueError("it does not match its checksum")
        if metadata[VERSION_KEY] == "1":  # it knows only the model that began it
            writers, written_by = [Writer(arrays["spaces"])], np.zeros(len(arrays["people"]), np.int32)
        else:
            stated, written_by = json.loads(arrays["writers"].tobytes()), arrays["written_by"]
            writers = [Writer(np.array(w["spaces"], np.float32), w["flip"], w["detector"]) for w in stated]
        faces = {name: arrays[name] for name in ("embeddings", "people", "digests", "impostor_scores")}
        photos, waiting = [""] * len(written_by), []
        if metadata[VERSION_KEY] not in ("1", "2"):
            photos, waiting = (json.loads(arrays[name].tobytes()) for name in ("photos", "waiting"))
        return Contents(
            json.loads(arrays["names"].tobytes()), writers=writers, written_by=written_by, photos=photos,
            waiting=[Origin(**face) for face in waiting], **faces,
        )  # fmt: skip
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{file}: cannot be read as a gallery ({error}). Restore it, or enroll into a new folder."
        ) from error


def write_gallery(folder: Path, contents: Contents) -> None:
    """Replace the gallery's file. The caller holds `changing`."""
    writers = [writer._asdict() | {"spaces": writer.spaces.tolist()} for writer in contents.writers]
    waiting = [face._asdict() for face in contents.waiting]
    lists = {"names": contents.names, "writers": writers, "photos": contents.photos, "waiting": waiting}
    encoded = {key: _as_bytes(value) for key, value in lists.items()}
    arrays = {key: np.ascontiguousarray(value) for key, value in (vars(contents) | encoded).items()}
    with atomic(folder / FILE) as draft:
        try:
            save_file(arrays, draft, {VERSION_KEY: str(VERSION), "crc32": _checksum(arrays)})
        except SafetensorError as error:  # as on a full disk
            raise OSError(str(error)) from error
        draft.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask


@contextmanager
def changing(folder: Path, sources: Sources = ()) -> Iterator[None]:
    """Hold the gallery for one change, and close it to users who cannot read the photos in `sources`.

    Readers need no lock, since the file is never written in place.
    """
    require_own_lock(folder)
    lock = FileLock(folder / LOCK)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(LOCK_SECONDS)
        except Timeout:
            raise InputError(f"{folder}: another process is still changing it. Try again later.") from None
    try:
        with writing(folder):  # what a killed change left may hold people who are removed later
            remove_drafts(drafts_of(folder / FILE))
        make_folder(folder, sources)
        yield
    finally:
        lock.release()


def stamp_of(folder: Path) -> tuple[int, ...]:
    """Return a value that changes whenever the gallery does."""
    with suppress(OSError):
        state = (folder / FILE).stat()
        return state.st_ino, state.st_ctime_ns, state.st_size
    return ()


def _require_unused(folder: Path) -> None:
    with writing(folder):
        if folder.exists() and not (folder.is_dir() and all(map(_is_own, folder.iterdir()))):
            raise InputError(f"{folder}: is no gallery. Give one that `svface enroll` made, or a new folder.")


def _is_own(path: Path) -> bool:
    return path.name in (LOCK, FILE, FORGOTTEN) or bool(DRAFT.fullmatch(path.name))


def _as_bytes(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    checksum = 0
    for key in sorted(arrays):
        checksum = zlib.crc32(arrays[key].reshape(-1).view(np.uint8).data, checksum)
    return str(checksum)
