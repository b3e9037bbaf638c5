"""`data.stage=auto`: decides whether a node should copy a set, where to, and for how long."""

import errno
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from ..runtime.allocation import allocation_end

# Not tmpfs, whose files count against a job's memory.
LOCAL_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay", "apfs"}
SHARE_OF_JOB = 0.1
SECONDS_WITHOUT_LIMIT = 300
SECONDS_BEFORE_PROJECTING = 5  # the first reads are the slowest


class CopyBudget:
    """The time that a job's automatic copies may take together."""

    def __init__(self, should_stop: Callable[[], bool]) -> None:
        end = allocation_end()
        left = 0 if end is None else end - time.time()
        self._seconds = SHARE_OF_JOB * left if left > 0 else SECONDS_WITHOUT_LIMIT
        self._deadline, self._should_stop = time.monotonic() + self._seconds, should_stop

    def limit(self, pieces: Iterator[bytes], size: int) -> Iterator[bytes]:
        """Yield the pieces of `size` bytes. Raise `OSError` on a stop, or if they will take too long."""
        started, done = time.monotonic(), 0
        for piece in pieces:
            done += len(piece)
            end = time.monotonic()
            if done and end - started >= SECONDS_BEFORE_PROJECTING:
                end = max(end, started + (end - started) * size / done)
            if self._should_stop():
                raise OSError(errno.ECANCELED, "the job is stopping")
            if end > self._deadline:
                raise OSError(errno.ETIMEDOUT, f"a copy would take more than {self._seconds:,.0f} s")
            yield piece


def scratch_for(data: Path) -> Path | None:
    """Return a temporary folder on this node's own disk, unless it has none or `data` is local already."""
    if file_system(data) in LOCAL_DISKS | {"tmpfs"}:
        return None
    folders = os.environ.get("SLURM_TMPDIR"), tempfile.gettempdir(), "/tmp"
    writable = (Path(folder) for folder in folders if folder and os.access(folder, os.W_OK))
    return next((folder for folder in writable if file_system(folder) in LOCAL_DISKS), None)


def file_system(path: Path) -> str:
    """Return the type of the file system that holds `path`, such as ext4 or nfs4."""
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = path.resolve()
    return next((types[folder] for folder in (real, *real.parents) if folder in types), "")
