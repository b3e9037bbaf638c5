"""Walking a folder of images, past what operating systems and file servers leave in it."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ...runtime.errors import InputError
from ...runtime.outages import raise_if_outage

# Thumbnails, recycle bins and snapshots of Synology, QNAP, NetApp, Windows, macOS and Linux.
HOUSEKEEPING = frozenset({
    "@eaDir", "#recycle", "#snapshot", "@Recycle", "@Recently-Snapshot", "@__thumb", "~snapshot",
    "$RECYCLE.BIN", "$Recycle.Bin", "RECYCLER", "System Volume Information",
    "Network Trash Folder", "Temporary Items", "lost+found",
})  # fmt: skip
MANIFEST, UNFINISHED = "aligned.json", ".aligning"


def is_aligned_set(folder: Path | str) -> bool:
    return any(os.path.lexists(f"{folder}/{name}") for name in (MANIFEST, UNFINISHED))


def is_housekeeping(folder: os.DirEntry[str]) -> bool:
    return folder.name in HOUSEKEEPING


def walk(
    folder: Path | str,
    skips: Callable[[os.DirEntry[str]], bool] = is_housekeeping,
    above: tuple[str, ...] = (),
) -> Iterator[os.DirEntry[str]]:
    """Yield every visible file below a folder in the order of the names, but for the folders it `skips`."""
    above = above or (os.path.realpath(folder),)  # the real paths down to `folder`
    for entry in visible_entries(folder, was_there=len(above) > 1):
        if not is_folder(entry):
            yield entry
        elif not skips(entry):
            real = os.path.realpath(entry) if entry.is_symlink() else f"{above[-1].rstrip('/')}/{entry.name}"
            if real not in above:  # a symbolic link back to a parent
                yield from walk(entry.path, skips, (*above, real))


def visible_entries(folder: Path | str, was_there: bool = False) -> list[os.DirEntry[str]]:
    """Return a folder's entries by name, without hidden ones and what macOS puts into archives."""
    try:
        with os.scandir(folder) as entries:
            visible = (entry for entry in entries if entry.name[0] != "." and entry.name != "__MACOSX")
            return sorted(visible, key=lambda entry: entry.name)
    except OSError as error:
        raise_if_outage(folder, error, was_there=was_there and not isinstance(error, PermissionError))
        raise InputError(
            f"{folder}: cannot be listed ({error.strerror}). Give a folder that you may read."
        ) from error


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:  # a link that leads in a circle, or where the user may not go
        raise_if_outage(entry.path, error)
        return False
