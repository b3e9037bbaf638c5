"""The files of a folder that svface does not read, counted by kind."""

import os
from collections import Counter

KINDS_NAMED, EXAMPLES = 10, 3
SYSTEM_FILES = "Thumbs.db", "desktop.ini", "forgotten.json"  # Windows hides two, and svface writes the last
REMEDIES = dict.fromkeys((".heic", ".heif"), " without `pip install pillow-heif`")


class LeftOut:
    """Counts files by kind. It keeps few names, since there can be one beside each of millions of images."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._examples: dict[str, list[str]] = {}

    def add(self, path: str) -> None:
        if path.endswith(SYSTEM_FILES):
            return
        ending = os.path.splitext(path)[1].lower()  # noqa: PTH122 (a Path for each file is slow)
        if not ending[1:].isalnum() or ending[1:].isdigit():  # as in IMG.0001
            ending = ""
        self._counts[ending] += 1
        if self._counts[ending] <= EXAMPLES:
            self._examples.setdefault(ending, []).append(path)

    def notes(self) -> list[str]:
        """Return a line for each kind, the commonest first."""
        notes, kinds = [], self._counts.most_common(KINDS_NAMED)
        for ending, count in kinds:
            kind = f"ending in {ending}" if ending else "without an image's ending"
            examples = ", ".join(self._examples[ending]) + ", ..." * (count > EXAMPLES)
            notes.append(
                f"left out {count:,} file(s) {kind}, which svface does not read"
                f"{REMEDIES.get(ending, '')}: {examples}"
            )
        if rest := self._counts.total() - sum(count for _, count in kinds):
            notes.append(f"left out {rest:,} file(s) of other kinds")
        return notes
