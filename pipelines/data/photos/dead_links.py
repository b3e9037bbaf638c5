"""Paths that lead nowhere, and whether there are so many that their storage must be away."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from ...runtime.outages import StorageUnavailable, is_missing_or_empty, raise_if_outage
from .image_set import ImageSet
from .reading import Reading
from .strings import Strings

log = logging.getLogger(__name__)

# Links into a missing or empty folder are an outage from so many on. Fewer are left-overs.
LOST_LINKS, LOST_SHARE = 2, 0.01
IF_AWAY = "If their storage is away, start anew once it is back"


def missing_notes(images: ImageSet, reading: Reading, other_links: Sequence[str] = ()) -> list[str]:
    """Warn of a set's `missing` images. Too many are an outage, or a note if `reading` allows them.

    `other_links` are a folder's dead links without an image's name, which may have led to people's folders.
    """
    path, missing = images.path, Strings(map(images.store.describe, sorted(images.missing)))
    kind = "links" if os.path.isdir(path) else "paths"  # noqa: PTH112 (Path's can raise)
    lost = _lost_volume(other_links, len(images.people), kind) or _lost_volume(missing, len(images), kind)
    if lost and not reading.allow_dead_links:
        raise StorageUnavailable(f"{path}: {lost}")
    if other_links:
        text = f"%s: left out {len(other_links):,} link(s) that lead nowhere, such as %s. %s."
        log.warning(text, path, os.path.relpath(other_links[0], path), IF_AWAY)
    if missing:
        text = "%s: %d of its %d images do not exist, such as %s. %s."
        log.warning(text, path, len(missing), len(images), missing[0], IF_AWAY)
    return [lost] if lost else []


def _lost_volume(dead: Sequence[str], total: int, kind: str) -> str | None:
    """Return the evidence that the storage behind `dead` paths is away, or None if there is too little."""
    targets = (Path(os.path.realpath(path)).parent for path in dead)
    lost = Strings(map(str, filter(is_missing_or_empty, targets)))
    if len(lost) < max(LOST_LINKS, LOST_SHARE * total):
        return None
    return (
        f"{len(lost):,} of its {kind} lead into folders that are missing or empty, such as {lost[0]} "
        f"(if those are gone for good, delete the {kind}, or give `align` --skip-missing)"
    )


def is_dead_link(entry: os.DirEntry[str]) -> bool:
    try:
        if entry.is_symlink():
            entry.stat()
    except OSError as error:
        raise_if_outage(entry.path, error)
        return True
    return False
