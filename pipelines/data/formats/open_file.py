"""Reading large files at an offset, from many threads, for a whole run."""

import bisect
import errno
import itertools
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...runtime.outages import StorageUnavailable


class OpenFile:
    """Threads may share it. So may a process that is given `descriptor` and a pickle."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._hold(os.open(path, os.O_RDONLY))
        self.size, self._inode = os.fstat(self.descriptor).st_size, _inode(self.descriptor)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        with suppress(OSError):
            if _inode(self.descriptor) == self._inode:
                return self._hold(os.dup(self.descriptor))
        self._hold(os.open(os.devnull, os.O_RDONLY))
        return self._reopen()

    def read(self, size: int, offset: int) -> bytes:
        """What the file had there when it was opened, or `StorageUnavailable`."""
        try:
            return read_exactly(self.descriptor, size, offset, self.size)
        except OSError as error:
            self._reopen()  # a handle stays stale after its storage is back
            raise StorageUnavailable(f"{self.path}: cannot be read now ({error.strerror})") from error

    def _hold(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def _reopen(self) -> None:
        with suppress(OSError), self.path.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size == self.size:
                os.dup2(file.fileno(), self.descriptor, inheritable=False)
                self._inode = _inode(self.descriptor)


class JoinedFiles:
    """Files taken end to end. There can be too many to keep open."""

    def __init__(self, paths: Sequence[Path], sizes: Sequence[int]) -> None:
        self._paths, self._sizes = paths, sizes
        self._starts = list(itertools.accumulate(sizes, initial=0))[:-1]

    def locate(self, offset: int) -> tuple[Path, int]:
        number = bisect.bisect(self._starts, offset) - 1
        return self._paths[number], offset - self._starts[number]

    def read(self, size: int, offset: int) -> bytes:
        """Bytes of the one file that holds `offset`, or `StorageUnavailable`."""
        number = bisect.bisect(self._starts, offset) - 1
        try:
            descriptor = os.open(self._paths[number], os.O_RDONLY)  # a file object would triple the cost
            try:
                return read_exactly(descriptor, size, offset - self._starts[number], self._sizes[number])
            finally:
                os.close(descriptor)
        except OSError as error:  # it was complete and readable at the start
            raise StorageUnavailable(
                f"{self._paths[number]}: cannot be read now ({error.strerror})"
            ) from error


def read_exactly(descriptor: int, size: int, offset: int, file_size: int) -> bytes:
    """Fewer bytes only where a file of `file_size` ends."""
    data = os.pread(descriptor, size, offset)
    while len(data) < min(size, file_size - offset):
        if not (more := os.pread(descriptor, size - len(data), offset + len(data))):
            raise OSError(errno.EIO, "it has become shorter")
        data += more
    return data


def _inode(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino
