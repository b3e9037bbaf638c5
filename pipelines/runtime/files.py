"""Writing outputs: each appears only when it is complete, and is no more open than its sources."""

import itertools
import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from .errors import InputError
from .permissions import PRIVATE_FOLDER, Sources, copy_access, denied_bits, restrict
from .signals import signals_postponed

DRAFT_STEM = 50  # characters of up to four bytes, so that a draft's name fits wherever its target's does
DRAFT = re.compile(r"\.(?P<stem>.*)\.(?:(?P<host>\w{8})-(?P<pid>\d+)-)?[0-9a-f]{8}\.partial(?P<suffix>.*)")
ABANDONED_SECONDS = 3600
LARGE_FOLDER = 1000
_drafts_in_large_folders: dict[Path, list[re.Match[str]]] = {}

Check = Callable[[Path], None]
"""Is given a complete draft, and raises an error if that must not take its target's place."""

Guard = Callable[[Path, Path], None]
"""Is given a target and its complete draft, and closes the draft to further users."""
_guard: ContextVar[Guard | None] = ContextVar("guard", default=None)


@contextmanager
def atomic(target: Path, sources: Sources = (), check: Check | None = None) -> Iterator[Path]:
    """Yield a path in a private folder beside `target`. The file or folder made there becomes `target`.

    It gets the permissions of what it replaces, less those of users who cannot read `sources`. After any
    failure or signal nothing is left behind and an older `target` is untouched. What a kill leaves is removed
    when the same target is written again.
    """
    given, target = target, target.resolve()
    mark = f"{_host()}-{os.getpid()}-{secrets.token_hex(4)}"
    folder = target.with_name(f".{target.stem[:DRAFT_STEM]}.{mark}.partial{target.suffix}")
    # Writers and readers go by the suffix, which the file behind a link may lack.
    draft = folder / (given.name if given.suffix else target.name)
    with signals_postponed(can_wait=lambda: False), writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        was_link = given.is_symlink()
        for earlier in drafts_of(target):
            with suppress(OSError):  # another user's, or one that has just been published
                if is_abandoned(earlier):
                    remove(earlier)
        try:
            folder.mkdir(PRIVATE_FOLDER)
            yield draft
            if check:
                check(draft)
            if was_link and not given.is_symlink():  # it was moved aside, and what it led to must stay
                with atomic(given, sources) as in_its_place:
                    shutil.copyfile(draft, in_its_place)
                    copy_access(draft, in_its_place)
            else:
                settle_access(draft, given, sources)
                publish(draft, target)
        finally:
            remove(folder)


def settle_access(draft: Path, target: Path, sources: Sources) -> None:
    """Give a draft the permissions that `atomic` publishes it with."""
    copy_access(target, draft)
    restrict(draft, denied_bits(sources, target))
    if guard := _guard.get():
        guard(target, draft)


@contextmanager
def guarded_by(guard: Guard) -> Iterator[None]:
    """Let `guard` see each draft of this thread before it is published."""
    token = _guard.set(guard)
    try:
        yield
    finally:
        _guard.reset(token)


def move_aside(file: Path, to: Path) -> None:
    """Rename a file. A link still leads to the same file afterwards."""
    if file.is_symlink() and not file.readlink().is_absolute():
        to.symlink_to(os.path.relpath(os.path.realpath(file), to.parent.resolve()))
        file.unlink()
    else:
        file.rename(to)


def make_folder(folder: Path, sources: Sources) -> int:
    """Make a folder of svface's, or close it, to be as private as `sources`. Return the denied mode bits."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        restrict(folder.resolve(), denied := denied_bits(sources, folder))
    return denied


def expand_user(path: str | os.PathLike[str]) -> Path:
    """Expand a leading ~. As in a shell, a name such as ~old stays as it is where there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises)


def require_unused(folder: Path) -> None:
    with writing(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder}: already exists. Choose a new or empty folder.")


def drafts_of(target: Path) -> list[Path]:
    """Return what `atomic` has under way for `target`, or left behind when its process was killed."""
    folder, wanted = target.parent, (target.stem[:DRAFT_STEM], target.suffix)
    if (drafts := _drafts_in_large_folders.get(folder)) is None:
        names = [path.name for path in folder.glob("*")]
        drafts = [match for name in names if (match := DRAFT.fullmatch(name))]
        if len(names) > LARGE_FOLDER:  # listing it for each of its files would take quadratic time
            _drafts_in_large_folders[folder] = drafts
    return [folder / draft[0] for draft in drafts if draft.group("stem", "suffix") == wanted]


def remove_drafts(drafts: Iterable[Path]) -> None:
    """Remove those of the paths that `atomic` made. The caller holds a lock that keeps other writers out."""
    for path in drafts:
        if DRAFT.fullmatch(path.name):
            with suppress(PermissionError):  # another user's
                remove(path)


def numbered_names(path: Path) -> Iterator[Path]:
    """Yield `path`, then the same with -2, -3 and so on, for setting something aside without a loss."""
    yield path
    yield from (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))


def publish(draft: Path, target: Path) -> None:
    """Rename a file or a flat folder, after its bytes have reached the disk."""
    if draft.is_dir():
        for path in draft.iterdir():
            sync(path)
    sync(draft)
    draft.replace(target)
    sync(target.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Explain a failure to write `target`."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{target}: cannot be written ({error.strerror or error}). "
            "Check the path, its permissions and the free space."
        ) from error


def is_abandoned(draft: Path) -> bool:
    """Whether a draft's process has ended. On another host, a long idle time stands in for that."""
    import psutil

    match = DRAFT.fullmatch(draft.name)
    assert match
    if match["host"] in (_host(), None):
        return not match["pid"] or not psutil.pid_exists(int(match["pid"]))
    written = max(path.stat().st_mtime for path in (draft, *draft.rglob("*")))
    return time.time() - written > ABANDONED_SECONDS


def _host() -> str:
    """Return an id that processes share if they see each other. Containers may share a host name alone."""
    namespace = Path("/proc/self/ns/pid")
    name = f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}"
    return f"{zlib.crc32(name.encode()):08x}"


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
