"""Dangling symbolic links, and whether there are so many that their storage must be away."""

import os
from pathlib import Path

from ...runtime.outages import is_missing_or_empty, raise_if_outage

# Links into a missing or empty folder are an outage from so many on. Fewer are left-overs.
LOST_LINKS, LOST_SHARE = 2, 0.01


class Tally:
    def __init__(self) -> None:
        self.count, self.example = 0, ""

    def add(self, example: str) -> None:
        self.count, self.example = self.count + 1, self.example or example


class DeadLinks:
    """Counts the paths that lead nowhere. Its messages are to follow the folder's name and a colon."""

    def __init__(self, kind: str = "links") -> None:
        self._kind = kind
        self._others, self._lost_folders, self._lost_images = Tally(), Tally(), Tally()

    def add_image(self, path: str) -> None:
        """Count a path with an image's name."""
        _add_if_lost(path, self._lost_images)

    def add_other(self, path: str, shown: str) -> None:
        """Count any other path, which may have led to an identity's folder."""
        _add_if_lost(path, self._lost_folders)
        self._others.add(shown)

    def note(self) -> str | None:
        count, example = self._others.count, self._others.example
        return f"left out {count:,} link(s) that lead nowhere, such as {example}" if count else None

    def lost_volume(self, people: int, images: int) -> str | None:
        """What suggests that linked storage is away, if anything does."""
        for lost, total in (self._lost_folders, people), (self._lost_images, images):
            if lost.count >= max(LOST_LINKS, LOST_SHARE * total):
                return (
                    f"{lost.count:,} of its {self._kind} lead into folders that are missing or empty, "
                    f"such as {lost.example} (if those are gone for good, delete the {self._kind}, or "
                    "give `align` --skip-missing)"
                )
        return None


def is_dead_link(entry: os.DirEntry[str]) -> bool:
    try:
        if entry.is_symlink():
            entry.stat()
    except OSError as error:
        raise_if_outage(entry.path, error)
        return True
    return False


def _add_if_lost(path: str, lost: Tally) -> None:
    if is_missing_or_empty(target := Path(os.path.realpath(path)).parent):
        lost.add(str(target))
