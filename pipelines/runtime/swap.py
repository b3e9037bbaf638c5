"""Replacing several files of a folder as one step, so that a kill leaves the old ones or the new ones.

The new files are written beside the old, and one rename commits them. Whoever opens the folder next moves
them into place, if the writer could not. The folder itself stays, so it may be a mount point or hold a lock.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import InputError
from .files import atomic, sync
from .permissions import copy_access

SWAP = ".swap"
NEW, OBSOLETE = "new", "obsolete"  # in it: the new files, and an empty namesake of each file to remove


@contextmanager
def swapping(folder: Path, obsolete: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, whose files then replace their namesakes in `folder`. The caller locks that.

    The files at the relative paths `obsolete`, which is read last, are removed. All others stay.
    """
    finish_swap(folder)
    with atomic(folder / SWAP) as draft:
        (new := draft / NEW).mkdir(parents=True)
        yield new
        for name in obsolete:
            if not os.path.lexists(new / name):
                (draft / OBSOLETE / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / OBSOLETE / name).touch()
        for file in _files_below(new):
            copy_access(folder / file, new / file)
        for path in draft.rglob("*"):
            sync(path)
        _require_inside(folder, draft)
    finish_swap(folder)


def finish_swap(folder: Path) -> None:
    """Complete a swap that was committed, if there is one. Several processes may do so at once."""
    if not os.path.isdir(swap := folder / SWAP):  # noqa: PTH112 (Path's can raise)
        return
    try:
        _require_inside(folder, swap)
        changed = {folder}
        for name in _files_below(swap / NEW):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                (swap / NEW / name).replace(folder / name)
            changed.add((folder / name).parent)
        for name in _files_below(swap / OBSOLETE):
            (folder / name).unlink(missing_ok=True)
            for parent in name.parents[:-1]:
                with suppress(OSError):  # it holds other files
                    (folder / parent).rmdir()
        for each in changed:
            sync(each)
    except OSError as error:
        raise InputError(
            f"{folder}: was being changed when its command ended, and that cannot be completed "
            f"({error.strerror}). Run `svface inspect` on it as a user who may write there."
        ) from error
    shutil.rmtree(swap, ignore_errors=True)


def _require_inside(folder: Path, swap: Path) -> None:
    """Refuse links that lead out of the folder, since a set from elsewhere could bring a swap with it."""
    ends = [swap / NEW, swap / OBSOLETE]
    ends += {(folder / name).parent for tree in ends for name in _files_below(tree)}
    for end in ends:
        if not end.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{end}: is a link that leads out of {folder}. Put a copy in its place.")


def _files_below(tree: Path) -> list[Path]:
    def fail_unless_gone(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    found = os.walk(tree, onerror=fail_unless_gone)
    return [Path(parent, name).relative_to(tree) for parent, _, names in found for name in names]
