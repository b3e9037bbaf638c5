"""File permissions that keep an output as private as its sources, and as the file that it replaces."""

import itertools
import logging
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

GROUP, OTHERS = stat.S_IRWXG, stat.S_IRWXO
PRIVATE_FOLDER = 0o700
SAMPLED_ENTRIES = 1000  # in each of two walks of a source folder, which may hold millions

Sources = Iterable[Path | None]
"""The files and folders that an output's faces come from."""


def denied_bits(sources: Sources, target: Path) -> int:
    """Return the mode bits that `target` must lack, since their users cannot read all of `sources`."""
    target, denied = Path(os.path.realpath(target)), 0
    group = _group_of_new_file(target)
    sample = {path for source in sources if source for path in _sample(Path(os.path.realpath(source)))}
    # A folder above both guards the output as it does the source.
    for folder in {folder for path in sample for folder in path.parents}.difference(target.parents):
        denied |= _denied_by(folder, stat.S_IXOTH, group)
    for path in sample:
        denied |= _denied_by(path, stat.S_IROTH, group)
    return denied


def inherit_privacy(predecessor: Path, new: Path) -> None:
    """Close `new` to the users whom the mode of `predecessor` keeps out."""
    restrict(new, _denied_by(predecessor, stat.S_IROTH, new.stat().st_gid))


def restrict(path: Path, denied: int) -> None:
    """Take the mode bits `denied` from a file, or from a folder and all in it. Links are not followed."""
    if not denied or path.is_symlink() or not path.exists():
        return
    for each in itertools.chain([path], path.rglob("*") if path.is_dir() else ()):
        with suppress(FileNotFoundError):  # a draft that has been published meanwhile
            if not each.is_symlink():
                _change_mode(each, stat.S_IMODE(each.stat().st_mode) & ~denied)


def copy_access(replaced: Path, new: Path) -> None:
    """Give `new` the owner, the group and the mode of `replaced`, as far as this user may."""
    try:
        before = replaced.stat()
    except FileNotFoundError:
        return
    for owner in before.st_uid, -1:
        with suppress(OSError):
            os.chown(new, owner, before.st_gid)
            break
    mode = stat.S_IMODE(before.st_mode)
    if new.stat().st_gid != before.st_gid:  # the new group gets no more than everybody had
        mode &= ~GROUP | (mode & OTHERS) << 3
    _change_mode(new, mode)
    restrict(new, sum(users for users in (GROUP, OTHERS) if not mode & users))


def _change_mode(path: Path, mode: int) -> None:
    if stat.S_IMODE(path.stat().st_mode) != mode:
        try:
            path.chmod(mode)
        except FileNotFoundError:
            raise
        except OSError as error:  # it is another user's, or the file system has no modes
            log.warning("%s: cannot get the mode %o (%s). Check who may read it.", path, mode, error.strerror)


def _denied_by(path: Path, bit: int, group: int) -> int:
    """Return the mode bits of the users who lack the right `bit` to `path`, for an output of `group`."""
    with suppress(OSError):  # what cannot be reached gives no faces
        status = path.stat()
        if not status.st_mode & bit:
            return OTHERS if status.st_mode & (bit << 3) and status.st_gid == group else OTHERS | GROUP
    return 0


def _sample(source: Path) -> Iterator[Path]:
    """Yield `source`, its uppermost entries and some of its deepest. A link gives what it leads to."""
    yield source
    for walk in _breadth_first, _depth_first:
        for entry in itertools.islice(walk(source), SAMPLED_ENTRIES):
            yield Path(os.path.realpath(entry) if entry.is_symlink() else entry)


def _breadth_first(source: Path) -> Iterator[os.DirEntry[str]]:
    folders = [source]
    for folder in folders:
        for entry in _entries(folder):
            yield entry
            folders += [Path(entry)] * os.path.isdir(entry)  # noqa: PTH112 (the entry's can raise)


def _depth_first(source: Path) -> Iterator[os.DirEntry[str]]:
    for entry in _entries(source):
        yield entry
        yield from _depth_first(Path(entry))


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """Yield what is in a folder, without what a system keeps there. A file has nothing."""
    with suppress(OSError), os.scandir(folder) as entries:
        yield from (each for each in entries if not each.name.startswith(".") and each.name != "lost+found")


def _group_of_new_file(target: Path) -> int:
    for path in target, *target.parents:
        with suppress(OSError):
            status = path.stat()
            return status.st_gid if path == target or status.st_mode & stat.S_ISGID else os.getegid()
    return os.getegid()
