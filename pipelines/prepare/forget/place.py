"""What every place that can hold a person has in common, and the places that are no sets of svface's."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from ...data.forgotten import FORGOTTEN, read_forgotten
from ...data.open_images import open_images
from ...data.photos.image_set import ImageFiles, ImageSet, ImagesInMemory
from ...data.photos.reading import Reading
from ...inference.extraction import examples
from ...inference.gallery.changes import existing, shrink, without_faces
from ...inference.gallery.faces import list_faces
from ...inference.gallery.store import FILE, Contents, read_gallery
from ...runtime.files import atomic, drafts_of, is_abandoned
from ...runtime.outages import Patience
from ...runtime.permissions import inherit_privacy
from .person import Target


class Place:
    """A set or a gallery, with what it holds of the target. Making one looks, and changes nothing."""

    kind: ClassVar[str]

    def __init__(self, path: Path, target: Target) -> None:
        self.path, self.target = path, target
        self.images = ImageSet(path, ImagesInMemory([], []), range(0))
        self.theirs = np.zeros(0, bool)
        """Which of `images` show them."""
        self.traces: list[str] = []
        """In words, what else of theirs is there."""
        self.beyond_reach: list[str] = []
        """In words, what erasing leaves."""
        self.joined_with: set[str] = set()
        """The names under which a cleaning has put their images."""
        self.was_erased = False
        self.look()

    @property
    def has_them(self) -> bool:
        return bool(self.theirs.any() or self.traces)

    def look(self) -> None:
        raise NotImplementedError

    def erase(self) -> None:
        """Take them out, so that a kill leaves the place whole, with them or without."""

    def their_images(self) -> set[str]:
        """Return the names of all their images that the place knows."""
        return set(map(self.images.name, np.flatnonzero(self.theirs).tolist()))

    def origins(self) -> dict[str, str]:
        """Return each of the joined sets that gave it an image of theirs, with one such image's name."""
        return {}

    def dropped_images(self) -> Iterator[str]:
        """Yield the names of others' images that are not among `images`, and of which it keeps something."""
        return iter(())

    def unfinished_work(self) -> list[Path]:
        """Return what stopped commands have left there. It does not say whose faces it holds."""
        return []

    @contextmanager
    def held(self) -> Iterator[Self]:
        """Yield the place as it is once no other command can change it."""
        yield self

    def note_links(self, *files: Path) -> None:
        """Note the files whose old contents live on elsewhere when they are replaced."""
        for file in files:
            if file.is_symlink():
                self.beyond_reach.append(
                    f"{os.path.realpath(file)}: stays, since {file} is only a link to it"
                )
            elif file.exists() and file.stat().st_nlink > 1:
                self.beyond_reach.append(f"{file}: has hard links elsewhere, which keep its old contents")

    def note_photos(self, photos: Iterable[str]) -> None:
        """Note their source photos that still exist, since a path need not show whose it is."""
        if there := sorted(filter(os.path.isfile, photos)):
            folder = os.path.commonpath([Path(photo).parent for photo in there])
            self.beyond_reach.append(
                f"{folder}: has {len(there):,} source photo(s) of theirs for {self.path} "
                f"({examples([os.path.relpath(photo, folder) for photo in there])}). Delete them yourself"
            )


class GalleryPlace(Place):
    kind = "gallery"
    contents: Contents

    def look(self) -> None:
        self.contents = existing(self.path, read_gallery(self.path))
        self.images = _faces_of(self.path, self.contents)
        self.theirs = self.target.select(self.images)
        self.was_erased = any(map(read_forgotten(self.path).has_person, self.target.names))
        if self.has_them:
            self.note_links((self.path / FILE).resolve())  # a gallery is written through a link
            self.note_photos(self.their_images())

    def unfinished_work(self) -> list[Path]:
        return list(filter(is_abandoned, drafts_of(self.path / FILE)))

    def erase(self) -> None:
        shrink(self.path, self._without_them)

    def _without_them(self, gallery: Contents) -> Contents:
        """Write the record that keeps `enroll` from bringing them back, and return the gallery's rest."""
        faces, forgotten = _faces_of(self.path, gallery), read_forgotten(self.path)
        theirs = self.target.select(faces)
        digests = np.array([face.digest for face in gallery.origins()])
        only_theirs = map(bytes.fromhex, np.setdiff1d(digests[theirs], digests[~theirs]))
        forgotten.add(self.target.names, faces.take(np.flatnonzero(theirs)).names(), only_theirs)
        with atomic(self.path / FORGOTTEN) as draft:
            draft.write_text(forgotten.model_dump_json())
            inherit_privacy(self.path / FILE, draft)
        return without_faces(gallery, theirs.tolist())


def _faces_of(folder: Path, gallery: Contents) -> ImageSet:
    """Return a gallery's faces, named by their photos, or else by their ids."""
    faces = list_faces(gallery)
    people, labels = np.unique(np.array([face.person for face in faces], object), return_inverse=True)
    files = ImageFiles(Path("/"), [face.photo or face.id for face in faces])
    return ImageSet(folder, files, range(len(faces)), labels, people.tolist()).unchecked()


class ForeignSet(Place):
    """A set that svface did not write, or of which it cannot tell. It is searched and never changed."""

    kind = "foreign set"

    def look(self) -> None:
        self.images = open_set(self.path)
        self.theirs = self.target.select(self.images)
        if self.has_them:
            self.beyond_reach.append(
                f"{self.path}: has {self.theirs.sum():,} image(s) of them, and svface did not write it. Ask "
                "its makers, or leave them out of training with data.exclude"
            )


def open_set(path: Path) -> ImageSet:
    return open_images(path, Reading(patience=Patience(0)), people=True, quiet=True)
