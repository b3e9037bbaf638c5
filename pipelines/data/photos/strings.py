"""Containers that hold and search millions of names without a Python object for each."""

import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np


class Strings(Sequence[str]):
    """A list of text that is stored as one block of bytes."""

    def __init__(self, items: Iterable[str] = ()) -> None:
        self.data, self.edges = bytearray(), array("q", [0])
        for item in items:
            self.append(item)

    def append(self, item: str) -> None:
        self.data += os.fsencode(item)
        self.edges.append(len(self.data))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        index = range(len(self))[index]
        return os.fsdecode(bytes(self.data[self.edges[index] : self.edges[index + 1]]))


class StringIndex:
    """Finds where a text stands among `count` others, by a sorted array of their hashes."""

    def __init__(self, count: int, text_at: Callable[[int], str]) -> None:
        hashes = np.fromiter((hash(text_at(at)) for at in range(count)), np.int64, count)
        self._text_at, self._order = text_at, hashes.argsort(kind="stable")
        self._hashes = hashes[self._order]

    def find(self, text: str) -> list[int]:
        """Return the places that have this text, in ascending order."""
        start, stop = (self._hashes.searchsorted(hash(text), side) for side in ("left", "right"))
        return [at for at in self._order[start:stop].tolist() if self._text_at(at) == text]

    def repeats(self) -> Iterator[tuple[int, int]]:
        """Yield the first place of a text and a later one, for every later one."""
        for at in self._order[1:][np.diff(self._hashes) == 0].tolist():
            if (first := self.find(self._text_at(at))[0]) != at:
                yield first, at
