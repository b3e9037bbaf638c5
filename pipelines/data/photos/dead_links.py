"""Dangling symbolic links, and whether there are so many that their storage must be away."""

import os
from collections import Counter
from pathlib import Path

from ...runtime.outages import is_missing_or_empty, raise_if_outage

# Links into a missing or empty folder are an outage from so many on. Fewer are left-overs.
LOST_LINKS, LOST_SHARE = 2, 0.01


class DeadLinks:
    """Counts the paths that lead nowhere. Its messages are to follow the folder's name and a colon."""

    def __init__(self, kind: str = "links") -> None:
        self._kind, self._counts, self._examples = kind, Counter[str](), dict[str, str]()

    def add_image(self, path: str) -> None:
        """Count a path with an image's name."""
        self._add_if_lost("images", path)

    def add_other(self, path: str, shown: str) -> None:
        """Count any other path, which may have led to an identity's folder."""
        self._add_if_lost("folders", path)
        self._add("others", shown)

    def note(self) -> str | None:
        count, example = self._counts["others"], self._examples.get("others")
        return f"left out {count:,} link(s) that lead nowhere, such as {example}" if count else None

    def lost_volume(self, people: int, images: int) -> str | None:
        """Return the evidence that linked storage is away, or None if there is too little."""
        for lost, total in ("folders", people), ("images", images):
            if self._counts[lost] >= max(LOST_LINKS, LOST_SHARE * total):
                return (
                    f"{self._counts[lost]:,} of its {self._kind} lead into folders that are missing or "
                    f"empty, such as {self._examples[lost]} (if those are gone for good, delete the "
                    f"{self._kind}, or give `align` --skip-missing)"
                )
        return None

    def _add_if_lost(self, group: str, path: str) -> None:
        if is_missing_or_empty(target := Path(os.path.realpath(path)).parent):
            self._add(group, str(target))

    def _add(self, group: str, example: str) -> None:
        self._counts[group] += 1
        self._examples.setdefault(group, example)


def is_dead_link(entry: os.DirEntry[str]) -> bool:
    try:
        if entry.is_symlink():
            entry.stat()
    except OSError as error:
        raise_if_outage(entry.path, error)
        return True
    return False
