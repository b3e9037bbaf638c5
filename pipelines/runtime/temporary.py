"""A temporary folder that names a full `TMPDIR` as the cause of a failure."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .errors import InputError, Stopped, first_line

NEARLY_FULL = 1 << 20  # free bytes


@contextmanager
def temporary_folder() -> Iterator[str]:
    with ExitStack() as stack:
        top = tempfile.gettempdir()
        try:
            yield stack.enter_context(tempfile.TemporaryDirectory(prefix="svface-"))
        except Exception as error:
            if isinstance(error, InputError | Stopped):  # a failed write has freed its space again
                is_full = str(error).startswith(f"{top}/svface-") and os.strerror(errno.ENOSPC) in str(error)
            else:
                is_full = shutil.disk_usage(top).free < NEARLY_FULL
            if not is_full:
                raise
            raise InputError(
                f"{top}: is full, and temporary files go there ({first_line(error)}). "
                "Free some space, or set TMPDIR to another folder."
            ) from error
