"""Telling a storage outage from a corrupt file, and waiting for its end."""

import errno
import logging
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from .errors import Outage, SvfaceError

if TYPE_CHECKING:
    from .job import Job

log = logging.getLogger(__name__)

T = TypeVar("T")

OUTAGE_SECONDS = 120.0
PAUSE = 0.25
MOST_DROPPED = 0.2  # of a set or a gallery unasked, since a missing volume looks like deleted photos
# What a disk, a network or a mount answers, whichever file is asked for. Some exist on Linux alone.
STORAGE_ERRORS = {
    "EIO", "ESTALE", "ENOTCONN", "ETIMEDOUT", "ENXIO", "ENODEV", "ENOMEDIUM", "EREMOTEIO", "ENOLINK", "ECOMM",
    "EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH", "ENETRESET", "ECONNABORTED", "ECONNREFUSED",
    "ECONNRESET", "ESHUTDOWN", "EKEYEXPIRED", "EAGAIN", "EBUSY", "ENOMEM", "EMFILE", "ENFILE",
}  # fmt: skip


class StorageUnavailable(Outage):
    """The error of one attempt that has met an outage. The message is the file and the cause."""


def raise_if_outage(path: os.PathLike[str] | str | bytes, error: OSError, *, was_there: bool = False) -> None:
    """Raise `StorageUnavailable` if `error` says nothing about the file itself.

    An unmounted volume looks like missing files, so a file that `was_there` earlier is away, not corrupt.
    """
    is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
    if _is_storage_error(error) or (
        was_there and (is_missing or not os.path.exists(path))  # noqa: PTH110 (Path's can raise)
    ):
        raise StorageUnavailable(f"{os.fsdecode(path)}: cannot be read now ({error.strerror})") from error


def require_still_there(paths: Iterable[Path]) -> None:
    """Raise `StorageUnavailable` if one of these files, which were there earlier, is not."""
    for path in paths:
        try:
            path.stat()
        except OSError as error:
            raise_if_outage(path, error, was_there=not isinstance(error, PermissionError))


def is_missing_or_empty(folder: Path) -> bool:
    """Return whether a folder is missing or empty, as an unmounted volume is."""
    try:
        with os.scandir(folder) as entries:
            return not any(entries)
    except OSError as error:
        return isinstance(error, FileNotFoundError)


class Patience:
    """Retries work for a limited time while storage is away. Threads may share one."""

    def __init__(self, seconds: float = OUTAGE_SECONDS, job: "Job | None" = None) -> None:
        self._seconds, self._job = seconds, job
        self._quiet_until = 0.0

    def give_up(self) -> None:
        """From any thread, end all waiting now and from now on."""
        self._seconds = 0

    def retry_on_outage(self, work: Callable[[], T]) -> T:
        """Repeat `work` on `StorageUnavailable`. Raise `Outage` when time is up or the job must stop."""
        since = None
        while True:
            try:
                return work()
            except StorageUnavailable as away:
                now = time.monotonic()
                since = since or now
                if now - since >= self._seconds or (self._job and self._job.should_stop()):
                    raise Outage(
                        f"{away}. Waited {now - since:.0f} s for the storage. "
                        "Once it is back, run the same command again."
                    ) from away
                if now >= self._quiet_until:
                    self._quiet_until = now + self._seconds
                    log.warning("%s. Waiting up to %g s for the storage.", away, self._seconds)
            if self._job:
                self._job.pulse.beats += 1  # waiting is no hang
            time.sleep(PAUSE)

    def retry_write_on_outage(self, folder: Path, work: Callable[[], T]) -> T:
        """Repeat `work`, which writes into `folder`, while that is away. A full disk is no outage.

        The folder must hold files, and `work` must explain its errors and be safe to repeat.
        """

        def attempt() -> T:
            if is_missing_or_empty(folder):  # what is written now would lie under the mount point
                raise StorageUnavailable(f"{folder}: cannot be written now (it has gone, or is empty)")
            try:
                return work()
            except SvfaceError as error:
                cause = error.__cause__
                if isinstance(cause, OSError) and (
                    isinstance(cause, FileNotFoundError) or _is_storage_error(cause)
                ):
                    raise StorageUnavailable(f"{folder}: cannot be written now ({cause.strerror})") from error
                raise

        return self.retry_on_outage(attempt)


def _is_storage_error(error: OSError) -> bool:
    return errno.errorcode.get(error.errno or 0) in STORAGE_ERRORS
