"""The options for opening images. This module imports nothing heavy."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from ...runtime.outages import Patience


@dataclass(frozen=True)
class Reading:
    """How to read a folder, a list or a set."""

    person_depth: int | None = None
    """How many folders of a path name the person. By default one, unless that looks like the wrong level."""
    images: Path | None = None
    """The folder or set that a list's paths start from. By default the list's own folder."""
    same_names: Literal["join", "separate"] | None = None
    """What one name in several sets means."""
    suffixes: tuple[str, ...] | None = None
    """The endings of a folder's images. By default those of every format that svface decodes."""
    patience: Patience = field(default_factory=Patience)
    allow_dead_links: bool = False
    """Open a folder or a list even if many of its paths lead nowhere, as they do in an outage."""
    unlabelled: bool = False
    """People do not matter, so doubtful labels pass, and a folder with images at its top is one identity."""
    as_first_release: bool = False
    """Read as release 0.1 did, for the work that it began: every spelling of a name is a person of its own,
    and no person's folder is left out or refused."""

    def first_release(self) -> Self:
        return replace(self, as_first_release=True, same_names="separate")
