"""`svface.Gallery`: enrolling people and naming faces from Python."""

import logging
import os
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ...data.forgotten import FORGOTTEN, read_forgotten
from ...data.photos.given import Photo, is_one_photo, named_pixels
from ...data.photos.names import plain_name
from ...runtime.errors import InputError
from ...runtime.files import expand_user
from ..recognizer import PoorFace, Recognizer, pipeline_of, poor_among, subjects
from .changes import Entry, photo_digest, remove_people
from .faces import EnrolledFace, drop_faces, list_faces
from .open_gallery import Candidate, Match, OpenGallery

log = logging.getLogger(__name__)


class Gallery:
    """Enrolled people, kept in a folder. It follows the changes that other processes make there.

    Args:
        folder: a gallery, or where the first `enroll` is to make one.
        recognizer: its model must be in the gallery's embedding space.
    """

    def __init__(self, folder: str | PathLike[str], recognizer: Recognizer) -> None:
        if not isinstance(recognizer, Recognizer):
            raise InputError(f"recognizer: is a {type(recognizer).__name__}. Give svface.Recognizer(model).")
        self._recognizer = recognizer
        self._open = OpenGallery(expand_user(folder).absolute(), pipeline_of(recognizer))

    @property
    def people(self) -> list[str]:
        return list(gallery.names) if (gallery := self._open.contents()) else []

    def faces(self) -> list[EnrolledFace]:
        """Return each face with its person and photo, in the order of `embeddings`. Waiting ones follow."""
        return list_faces(gallery) if (gallery := self._open.contents()) else []

    def embeddings(self) -> tuple[np.ndarray, list[str]]:
        """Return a read-only unit row for each enrolled face, and its person: for an index such as FAISS."""
        gallery = self._open.populated()
        rows = gallery.embeddings.view()
        rows.flags.writeable = False
        return rows, [gallery.names[person] for person in gallery.people.tolist()]

    def enroll(self, person: str, photos: Photo | Sequence[Photo], *, replace: bool = False) -> list[str]:
        """Add the main face of each photo. With `replace`, the person's earlier faces are removed.

        A face that is too poor, does not fit the person's others or is enrolled under another name is left
        out. It returns those photos, each with the cause. If that leaves none, it raises `PoorFace`, and if a
        photo has no face, `NoFace`. A person or a photo that `svface forget` has erased from the gallery
        raises `InputError`. All three change nothing.
        """
        if not (isinstance(person, str) and person.strip()):
            raise InputError(f"person: {person!r} is no name. Give text.")
        if not (named := list(named_pixels(photos))):
            raise InputError(f"photos: there is none of {person!r}. Give at least one.")
        files = {name: file for name, _ in named if os.path.exists(file := expand_user(name).resolve())}  # noqa: PTH110
        digests = [(name, photo_digest(pixels)) for name, pixels in named]
        self._refuse_erased(person, digests, files)
        found = subjects(self._open.pipeline, named)
        entries = [
            Entry(
                plain_name(person), digest, face.embedding, name, detected.contested,
                str(files.get(name, "")),
            )
            for (_, digest), (name, face, detected) in zip(digests, found, strict=True)
            if not face.poor
        ]  # fmt: skip
        change = self._open.add(entries, replace=replace, sources=files.values()) if entries else None
        left_out = poor_among(found) + (change.left_out if change else [])
        if not (change and change.people):
            raise PoorFace(
                f"{'; '.join(left_out)}. Nothing was enrolled. Give a clear photo of {person!r} alone."
            )
        for each in left_out:
            log.warning("%s, so it was left out.", each)
        return left_out

    def remove(self, *people: str) -> None:
        """Take these people's names and faces out of the gallery's file."""
        remove_people(self._open.folder, people)

    def drop(self, *faces: str | PathLike[str]) -> None:
        """Remove single faces, by their ids or their photos' paths. A name goes with its last face."""
        drop_faces(self._open.folder, faces)

    def threshold(self, far: float | None = None) -> float:
        """Return the cosine above which at most the share `far` of strangers get a name, or `NoThreshold`."""
        return self._open.threshold(far, None).cosine

    def identify(
        self, photo: Photo, *, far: float | None = None, threshold: float | None = None
    ) -> list[Match]:
        """Return every face of a photo, named if its score is above `threshold` or `threshold(far)`."""
        if not is_one_photo(photo):
            raise InputError("identify: takes one photo. For a list, call identify_each.")
        return self.identify_each([photo], far=far, threshold=threshold)[0]

    def identify_each(
        self, photos: Sequence[Photo], *, far: float | None = None, threshold: float | None = None
    ) -> list[list[Match]]:
        """As `identify` for each photo, with the faces embedded in batches and one pass over the gallery."""
        chosen, found = self._open.threshold(far, threshold), self._recognizer.faces_in_each(photos)
        matches = iter(self._open.match([face for faces in found for face in faces], chosen))
        return [[next(matches) for _ in faces] for faces in found]

    def nearest(self, photo: Photo, k: int = 5) -> list[Candidate]:
        """Return the `k` people who are most like a photo's main face, the best first. It is no verdict."""
        if not is_one_photo(photo):
            raise InputError("nearest: takes one photo. For a list, call search(recognizer.embed(photos)).")
        return self.search(self._recognizer.embed([photo]), k)[0]

    def search(self, embeddings: ArrayLike, k: int = 5) -> list[list[Candidate]]:
        """As `nearest` for each row of this model's embeddings, of any norm. One vector counts as one row."""
        if not isinstance(k, int | np.integer) or k < 1:
            raise InputError(f"k: {k!r} is no number of people. Give a whole number from 1.")
        dim, rows = self._open.pipeline.embedder.dim, np.atleast_2d(embeddings)
        if rows.shape[1:] != (dim,) or rows.dtype.kind not in "fiu":
            raise InputError(
                f"embeddings: are {rows.dtype} of shape {rows.shape}. Give rows of {dim} numbers."
            )
        norms = np.linalg.norm(rows := rows.astype(np.float32), axis=1)
        if len(bad := np.flatnonzero(~(np.isfinite(norms) & (norms > 0)))):
            raise InputError(
                f"embeddings: row {bad[0]} is zero or not finite. Leave out photos without a face."
            )
        return self._open.nearest_people(rows / norms[:, None], int(k))

    def _refuse_erased(
        self, person: str, digests: list[tuple[str, bytes]], files: Mapping[str, Path]
    ) -> None:
        forgotten = read_forgotten(folder := self._open.folder)
        erased = [repr(person)] * forgotten.has_person(person)
        erased += [name for name, digest in digests if forgotten.has_file(digest)]
        if erased := erased + [name for name, file in files.items() if forgotten.has_image(str(file))]:
            raise InputError(
                f"{erased[0]}: was erased from {folder} by `svface forget`, so nothing was enrolled. "
                f"If they have agreed again, delete {folder / FORGOTTEN}."
            )
