"""Reading large files at an offset, from many threads, for a whole run."""

import bisect
import errno
import itertools
import os
import resource
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...runtime.outages import StorageUnavailable


class OpenFile:
    """A file that is read at offsets. Threads may share it, as may a process that has its `descriptor`."""

    def __init__(self, path: Path, size: int | None = None) -> None:
        """Open the file. `size` is its known length, and by default the length that it has now."""
        self.path = path
        self._own_descriptor(os.open(path, os.O_RDONLY))
        self.size = os.fstat(self.descriptor).st_size if size is None else size
        self._inode = _inode(self.descriptor)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        with suppress(OSError):
            if _inode(self.descriptor) == self._inode:
                return self._own_descriptor(os.dup(self.descriptor))
        self._own_descriptor(os.open(os.devnull, os.O_RDONLY))
        return self._reopen()

    def read(self, size: int, offset: int) -> bytes:
        """Return `size` bytes, or fewer where the file ends, or raise `StorageUnavailable`."""
        try:
            data = os.pread(self.descriptor, size, offset)
            while len(data) < min(size, self.size - offset):
                if not (more := os.pread(self.descriptor, size - len(data), offset + len(data))):
                    raise OSError(errno.EIO, "it has become shorter")
                data += more
            return data
        except OSError as error:
            self._reopen()  # a handle stays stale after its storage is back
            raise StorageUnavailable(f"{self.path}: cannot be read now ({error.strerror})") from error

    def _own_descriptor(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def _reopen(self) -> None:
        with suppress(OSError), self.path.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size == self.size:
                os.dup2(file.fileno(), self.descriptor, inheritable=False)
                self._inode = _inode(self.descriptor)


class JoinedFiles:
    """Several files that are read as one. Each stays open, since NFS asks the server at every open.

    Once the process has used half its descriptors, further files are opened for each read.
    """

    def __init__(self, paths: Sequence[Path], sizes: Sequence[int]) -> None:
        self._paths, self._sizes = paths, sizes
        self.starts = list(itertools.accumulate(sizes, initial=0))[:-1]
        self._open: dict[int, OpenFile] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": {}}

    def locate(self, offset: int) -> tuple[Path, int]:
        number = bisect.bisect(self.starts, offset) - 1
        return self._paths[number], offset - self.starts[number]

    def read(self, size: int, offset: int) -> bytes:
        """Return bytes of the one file that holds `offset`, or raise `StorageUnavailable`."""
        number = bisect.bisect(self.starts, offset) - 1
        return (self._open.get(number) or self._open_part(number)).read(size, offset - self.starts[number])

    def _open_part(self, number: int) -> OpenFile:
        path = self._paths[number]
        try:
            file = OpenFile(path, self._sizes[number])
        except OSError as error:  # it was complete and readable at the start
            raise StorageUnavailable(f"{path}: cannot be read now ({error.strerror})") from error
        if os.fstat(file.descriptor).st_size != file.size:  # its offsets would lead to other people's images
            raise StorageUnavailable(
                f"{path}: has changed since the set was opened (if it was updated on purpose, start again)"
            )
        # Descriptors are handed out lowest first. Reads are random, so evicting one would gain nothing.
        has_room = file.descriptor < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        return self._open.setdefault(number, file) if has_room else file


def raise_open_file_limit() -> None:
    """Let this process keep as many files open as the system allows. The usual limit is only 1,024."""
    with suppress(ValueError, OSError):  # macOS refuses its own hard limit
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _inode(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino
