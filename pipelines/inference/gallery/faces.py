"""A gallery's single faces: where each came from, listing them and dropping some. It needs no model."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ...data.photos.image_set import ImageFiles, ImageSet
from ...data.record_images import ListedRecords, Records
from ...runtime.errors import InputError
from ...runtime.files import expand_user
from .changes import shrink, without_faces
from .store import Contents, Origin

IN_SET = "//"  # parts a data set's path from its image's name. No resolved path holds it


@dataclass(frozen=True)
class EnrolledFace:
    person: str
    id: str
    """Names this face in any gallery and for any model."""
    photo: str | None
    """Its file, or SET//IMAGE. None if it was given as pixels, or enrolled before paths were recorded."""
    waiting: bool
    """A rebuild could not carry it over, so no search sees it."""


def photo_of(images: ImageSet, at: int) -> str:
    """Return where an image lies, in the form of `Contents.photos`."""
    store = images.store.records if isinstance(images.store, ListedRecords) else images.store
    if isinstance(store, Records):
        return f"{os.path.realpath(store.dataset.paths[0])}{IN_SET}{images.name(at)}"
    return os.path.realpath(images.describe(at)) if isinstance(store, ImageFiles) else ""


def face_id(face: Origin) -> str:
    return hashlib.sha256(ascii((face.person, face.digest)).encode()).hexdigest()[:12]


def list_faces(gallery: Contents) -> list[EnrolledFace]:
    return [
        EnrolledFace(face.person, face_id(face), face.photo or None, at >= len(gallery.people))
        for at, face in enumerate(gallery.origins())
    ]


def drop_faces(folder: Path, faces: Iterable[str | os.PathLike[str]]) -> tuple[Contents, Contents]:
    """Remove faces by their ids or their photos' paths. None is removed unless the gallery has them all."""
    wanted = {str(face): {str(face), os.path.realpath(expand_user(face))} for face in faces}

    def without_them(gallery: Contents) -> Contents:
        own = [{face_id(face), face.photo.replace(IN_SET, "/")} - {""} for face in gallery.origins()]
        known, asked = set().union(*own), set().union(*wanted.values())
        if unknown := [face for face, spellings in wanted.items() if spellings.isdisjoint(known)]:
            raise InputError(
                f"{folder}: has no face with the id or the photo {unknown[0]!r}, so none was dropped. "
                f"`svface enroll {folder} --list` shows its faces."
            )
        return without_faces(gallery, [not spellings.isdisjoint(asked) for spellings in own])

    return shrink(folder, without_them)
