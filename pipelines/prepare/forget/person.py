"""Whom to erase, and the rules by which a label or a path is theirs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ...data.photos.image_set import ImageSet
from ...data.photos.names import composed, plain_name
from ...data.photos.nesting import person_of
from ...runtime.files import expand_user
from ..clean.decisions import SEPARATED_NAME


@dataclass(frozen=True)
class Target:
    """The person to erase, as one place knows them."""

    names: frozenset[str]
    images: frozenset[str] = frozenset()
    """Single images of theirs that are filed under somebody else."""

    @classmethod
    def at(cls, place: Path, name: str, also: Sequence[str], images: Sequence[str]) -> Self:
        """Return the target in one place. An entry of the form PLACE:TEXT holds for that place alone."""
        names = frozenset(map(plain_name, [name, *_valid_in(place, also)])) - {""}
        return cls(names, frozenset(map(composed, _valid_in(place, images))))

    def is_named(self, name: str) -> bool:
        return plain_name(name) in self.names

    def is_in_path(self, path: str) -> bool:
        """Whether one of their names is among a path's folders."""
        folders = "/".join(["", *map(plain_name, path.split("/")[:-1]), ""])
        return any(f"/{name}/" in folders for name in self.names)

    def was_filed_as(self, label: str, image: str, by_folder: bool) -> bool:
        """Whether an image was theirs before `clean` or `pack` gave it this label.

        `by_folder` says that the source's folders were its people.
        """
        name = SEPARATED_NAME.sub("", label).removesuffix(f"@{image.partition('/')[0]}")
        is_other_number = name.isdecimal() and "@" in label  # each set has its own numbers
        folder = person_of(image, label.count("/") + 1) if by_folder else ""
        is_their_folder = (
            self.is_named(folder) and not folder.isdecimal()
        )  # a number can be a joined set's tag
        return (self.is_named(name) and not is_other_number) or is_their_folder

    def select(self, images: ImageSet, *, is_derived: bool = False) -> np.ndarray:
        """Return which images are theirs. In a set that `is_derived` from others, earlier labels count."""
        # The extra last entry serves the label NOBODY.
        theirs = np.array([*map(self.is_named, images.people), False])[images.labels]
        if self.images:
            theirs |= np.fromiter((composed(name) in self.images for _, name in labelled(images)), bool)
        if is_derived:
            by_folder = has_a_folder_each(images)
            theirs |= np.fromiter((self.was_filed_as(*each, by_folder) for each in labelled(images)), bool)
        return theirs


def labelled(images: ImageSet) -> Iterator[tuple[str, str]]:
    """Yield each image's person and name."""
    return ((images.person(at), images.name(at)) for at in range(len(images)))


def has_a_folder_each(images: ImageSet) -> bool:
    """Whether most of the images' names have their person as a folder."""
    sample = images.sample(1000)
    return 2 * sum(Target(frozenset([who])).is_in_path(name) for who, name in labelled(sample)) > len(sample)


def _valid_in(place: Path, entries: Sequence[str]) -> Iterator[str]:
    own = os.path.realpath(place)
    for entry in entries:
        colons = (at for at, letter in enumerate(entry) if letter == ":" and at)
        ends = (at for at in colons if os.path.realpath(expand_user(entry[:at])) == own)
        yield entry[next(ends, -1) + 1 :]
