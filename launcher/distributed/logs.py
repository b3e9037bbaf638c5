"""The log: standard error, on which only rank 0 prints, and whose failure ends no work."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


class _StderrHandler(logging.Handler):
    """A log handler for the current sys.stderr, so that a progress bar can keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr, flush=True)


class _ForgivingStream(io.FileIO):
    """A wrapper of standard error that drops what a closed pipe, a lost terminal or a full disk refuses."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            if (written := super().write(data)) is not None:
                return written
        return len(data)


def start_logging(rank: int = 0) -> None:
    """Send svface's log to standard error. Ranks other than 0 would repeat its lines, and log only errors."""
    if sys.stderr is sys.__stderr__:  # else it is wrapped already, or a caller's own
        if sys.stderr is None:  # closed from the start, so the next file to be opened would become the log
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        encoding = getattr(sys.stderr, "encoding", None)
        log = io.BufferedWriter(_ForgivingStream(2, "w", closefd=False))
        sys.stderr = io.TextIOWrapper(log, encoding, "backslashreplace", line_buffering=True)
    logger = logging.getLogger("svface")
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO if rank == 0 else logging.ERROR)


@contextmanager
def logging_unless_configured(rank: int) -> Iterator[None]:
    """Show the command's lines in a program that has not set up logging itself."""
    logger = logging.getLogger("svface")
    if logger.hasHandlers():
        yield
        return
    handler, level = _StderrHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(level or (logging.INFO if rank == 0 else logging.ERROR))
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
