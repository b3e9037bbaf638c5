"""Failures that svface can explain. The command prints their message without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

OVERWRITE = "Choose another name, or add --overwrite."


class SvfaceError(Exception):
    """The job cannot continue, and the message says why and what to do."""

    exit_code = 1


class InputError(SvfaceError):
    """A file, key or flag is wrong. The message names it, the cause and the remedy."""

    exit_code = 2


class FailedElsewhere(SvfaceError):
    """Another rank has an unexpected error, and raises that itself."""


class Stopped(SvfaceError):
    """The job was told to stop and lost nothing: the same command resumes it."""

    exit_code = 75  # EX_TEMPFAIL


class Outage(Stopped):
    """Storage has been unavailable for longer than the job waits. The data itself may be valid."""


@contextmanager
def explained_read(file: object, remedy: str = "Check the path.") -> Iterator[None]:
    """Turn a failure to read a user's file into an `InputError`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}). {remedy}") from error


def first_line(error: object) -> str:
    """Return the first line of another library's error, to quote in a message."""
    return str(error).strip().partition("\n")[0]
