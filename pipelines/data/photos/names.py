"""The one rule for people's names, and the spellings of an image's path that lead to the same image."""

import posixpath
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from .images import is_photo_name

NOBODY = -1
"""The label of an image that has no person."""


def composed(text: str) -> str:
    """Join accents to their letters, which macOS stores apart."""
    return unicodedata.normalize("NFC", text)


def plain_name(name: str) -> str:
    """Return the form of a person's or a group's name in which names that print alike are equal.

    It is empty for a blank name, which is nobody's. Letter case counts, since generated names can differ
    in nothing else.
    """
    return " ".join(composed(name).split())


def letters_of(name: str) -> str:
    """Return a name without its case, accents, spaces and punctuation, or a number without its zeros."""
    return re.sub(r"[\W_]|^0+(?=\d+$)", "", unicodedata.normalize("NFKD", name).casefold())


def join_spellings(spellings: Iterable[str]) -> tuple[np.ndarray, list[str]]:
    """Return a label for each spelling, which those that print alike share, and each label's name."""
    labels: dict[str, int] = {}
    found = (labels.setdefault(name, len(labels)) if name else NOBODY for name in map(plain_name, spellings))
    return np.fromiter(found, np.int32), list(labels)


def plain_path(path: str) -> str:
    """Return a listed path with forward slashes, and without detours such as `./`."""
    return posixpath.normpath(path.replace("\\", "/"))


def stem(path: str) -> str:
    """Return what an image's copies have in common: crops go round as both JPEG and PNG."""
    return composed(path.rpartition(".")[0] if is_photo_name(path) else path)


def tail(path: str, depth: int) -> str:
    """Return the `stem` of the last `depth` parts of a plain path."""
    return stem("/".join(path.split("/")[-depth:]))
