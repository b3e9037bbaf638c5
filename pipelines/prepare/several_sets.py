"""Several sets taken as one: what their images and people are called, so that no two share a name."""

import bisect
import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data.formats.recordio import RECORDS
from ..data.formats.sources import holds_records, is_list
from ..data.photos.image_set import ImageSet, ImageStore
from ..data.photos.names import NOBODY, plain_name
from ..data.photos.reading import Reading
from ..runtime.errors import InputError
from ..runtime.files import numbered_names


def readings_of(paths: Sequence[Path], reading: Reading) -> list[Reading]:
    """Return how to read each set. `--images` and `--person-depth` go to those that can take them."""
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise InputError(f"{' '.join(map(str, paths))}: one of these sets is given twice. Give each once.")
    has_list, has_files = any(map(is_list, paths)), not all(map(holds_records, paths))
    return [
        replace(
            reading,
            images=None if has_list and not is_list(path) else reading.images,
            person_depth=None if has_files and holds_records(path) else reading.person_depth,
        )
        for path in paths
    ]


class JointNames:
    """Names the images and people of several sets. Those of the first keep their names.

    A later set's images are `TAG/name`, where the tag is that set's own name. Its people become `name@TAG`
    where an earlier set has the name.
    """

    def __init__(self, paths: Sequence[Path], first: ImageSet | None) -> None:
        self._paths, self._tags, self._owners = paths, [""], dict[str, tuple[int, str]]()
        names = first.names() if first and len(paths) > 1 else ()
        taken = {name.partition("/")[0] for name in names if "/" in name}
        for path in map(Path, map(os.path.abspath, paths[1:])):
            own = path.parent.name if path.name == RECORDS else path.name
            tags = (each.name for each in numbered_names(Path(own or "set")))
            self._tags.append(next(tag for tag in tags if tag not in taken and tag not in self._tags))

    def prefix(self, number: int) -> str:
        """Return what goes before the names of the images in the set with this number."""
        return f"{self._tags[number]}/" if number else ""

    def person(self, number: int, name: str, same_names: str | None = "separate") -> str:
        """Return the name of a set's person, after those of the sets before it were asked for.

        `same_names` is as `data.same_names`, and numbers are no names here either.
        """
        own = number, plain_name(name)
        while (owner := self._owners.setdefault(plain_name(name), own)) != own:
            if same_names != "separate" and owner[1] == own[1] and not own[1].isdecimal():
                if same_names:
                    break
                raise InputError(
                    f"{name!r} is in both {self._paths[owner[0]]} and {self._paths[number]}. If one name is "
                    "one person, add --same-names join. If it is not, add --same-names separate. To let the "
                    "faces decide, use `svface clean --add`."
                )
            name = f"{name}@{self._tags[number]}"
        return name


class JoinedImages(ImageStore):
    """The images of several sets, one after another, each set's named with a prefix."""

    def __init__(self, sets: Sequence[ImageSet], prefixes: Sequence[str]) -> None:
        self.sets, self._prefixes = sets, prefixes
        self.starts = list(itertools.accumulate(map(len, sets), initial=0))

    def locate(self, row: int) -> tuple[ImageSet, int]:
        """Return an image's set, and its position there."""
        number = self._number(row)
        return self.sets[number], row - self.starts[number]

    def name(self, row: int) -> str:
        return self._prefixes[self._number(row)] + ImageSet.name(*self.locate(row))

    def read(self, row: int, was_there: bool = True) -> bytes:
        return ImageSet.read(*self.locate(row))

    def describe(self, row: int) -> str:
        return ImageSet.describe(*self.locate(row))

    def stamp(self, row: int, was_there: bool) -> bytes:
        return ImageSet.stamp(*self.locate(row))

    def _number(self, row: int) -> int:
        return bisect.bisect(self.starts, row) - 1


def joined(sets: Sequence[ImageSet]) -> ImageSet:
    """Return labelled sets as one, in which each keeps its own people."""
    if len(sets) == 1:
        return sets[0]
    names, labels, people = JointNames([each.path for each in sets], sets[0]), [], list[str]()
    for number, each in enumerate(sets):
        labels.append(np.where(each.labels == NOBODY, NOBODY, each.labels + len(people)))
        people += (names.person(number, name) for name in each.people)
    store = JoinedImages(sets, list(map(names.prefix, range(len(sets)))))
    return replace(
        sets[0], store=store, rows=range(store.starts[-1]), labels=np.concatenate(labels, dtype=np.int32),
        people=people, lines=(),
    )  # fmt: skip
