"""Listing a folder that has one folder per identity, and all that is odd about it."""

import os
from collections.abc import Iterator
from pathlib import Path

from .dead_links import DeadLinks, Tally, is_dead_link
from .images import SUFFIXES, is_folder, visible_entries, walk_images
from .left_out import LeftOut
from .nesting import Nesting


class People:
    """Iterate once, for each identity's name and images in the order of the names. Then ask for the rest.

    At depth 0 the folder itself is the one identity.
    """

    def __init__(self, folder: Path, depth: int = 1, suffixes: tuple[str, ...] = SUFFIXES) -> None:
        self._folder, self._depth, self._suffixes = folder, depth, suffixes
        self._prefix = os.path.join(folder, "")  # noqa: PTH118
        self._left_out, self.nesting = LeftOut(), Nesting(folder, depth)
        self._strays, self._dead_links = Tally(), DeadLinks()
        self._people = self._images = 0

    def __iter__(self) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
        return self._below(self._folder, ()) if self._depth else self._as_one()

    def notes(self) -> list[str]:
        """What was left out. Each is to follow the folder's name and a colon."""
        notes = []
        if self._strays.count:
            notes.append(
                f"left out {self._strays.count:,} image(s) that lie above the identities' folders at "
                f"depth {self._depth}, such as {self._strays.example}"
            )
        return notes + self._left_out.notes()

    def dead_links(self) -> str | None:
        return self._dead_links.note()

    def lost_volume(self) -> str | None:
        return self._dead_links.lost_volume(self._people, self._images)

    def _as_one(self) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
        files = list(filter(self._is_image, walk_images(self._folder, wanted=lambda _: True)))
        self._people, self._images = 1, len(files)
        yield ".", files

    def _below(
        self, folder: Path | str, above: tuple[str, ...]
    ) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
        if (real := os.path.realpath(folder)) in above:  # a symbolic link back to a parent
            return
        for entry in visible_entries(folder, was_there=bool(above)):
            if not is_folder(entry):
                if self._is_image(entry) and above:  # those at the top are the index's `loose_images`
                    self._strays.add(self._relative(entry))
            elif len(above) + 1 < self._depth:
                yield from self._below(entry.path, (*above, real))
            elif files := list(
                filter(self._is_image, walk_images(entry.path, (*above, real), lambda _: True))
            ):
                for file in files:
                    self.nesting.add(self._relative(file))
                self._people, self._images = self._people + 1, self._images + len(files)
                yield self._relative(entry), files

    def _is_image(self, entry: os.DirEntry[str]) -> bool:
        """It also counts what is none. A dead link with an image's name is a corrupt record."""
        is_image, is_dead = entry.name.lower().endswith(self._suffixes), is_dead_link(entry)
        if is_dead and is_image:
            self._dead_links.add_image(entry.path)
        elif is_dead:
            self._dead_links.add_other(entry.path, self._relative(entry))
        elif not is_image:
            self._left_out.add(self._relative(entry))
        return is_image

    def _relative(self, entry: os.DirEntry[str]) -> str:
        return entry.path.removeprefix(self._prefix)


def loose_images(folder: Path, suffixes: tuple[str, ...]) -> list[str]:
    entries = visible_entries(folder)
    return [entry.name for entry in entries if entry.name.lower().endswith(suffixes) and not is_folder(entry)]
