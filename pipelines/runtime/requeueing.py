"""A job's side of requeueing: finding its folder again, and telling its batch script why it ended."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from .hardware.machine import cache_folder
from .outages import Patience, StorageUnavailable

# The script of `svface submit` sets both variables.
NOTES_VARIABLE = "SVFACE_JOB_NOTES"  # a folder on the script's node, which runs rank 0
RESUMES_VARIABLE = "SVFACE_JOB_RESUMES"  # 1 if a job has used the output folder before, else 0
PROGRESS, OUTAGE = "progress", "outage"
SLURM_LOG = "slurm-*.log"


def is_submitted() -> bool:
    """Whether this is a job of `svface submit`, all of whose starts append to one log."""
    return NOTES_VARIABLE in os.environ


def note_progress() -> None:
    """Tell the batch script that a later start will not have to repeat some work."""
    _note(PROGRESS)


def note_outage() -> None:
    """Tell the batch script that the job ends because storage is away, and not for lack of time."""
    _note(OUTAGE)


def remember_folder(folder: Path) -> None:
    """Record outside `folder` that a job has used it, for requeued jobs with a script of the user's own."""
    with suppress(OSError):
        (record := _record_of(folder)).parent.mkdir(exist_ok=True)
        record.touch()


def wait_for_folder(folder: Path, patience: Patience) -> None:
    """Wait for the folder of a requeued job, which would otherwise start afresh under the mount point."""

    def require_contents() -> None:
        if _looks_unmounted(folder):
            raise StorageUnavailable(
                f"{folder}: is missing or empty, although this job resumes there (if it was deleted on "
                "purpose, submit the job anew)"
            )

    if _resumes_in(folder):
        patience.retry_on_outage(require_contents)
    elif _looks_unmounted(folder):  # the user has deleted it
        with suppress(OSError):
            _record_of(folder).unlink()


def _resumes_in(folder: Path) -> bool:
    if RESUMES_VARIABLE in os.environ:
        return os.environ[RESUMES_VARIABLE] == "1"
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and os.path.lexists(_record_of(folder))


def _looks_unmounted(folder: Path) -> bool:
    """Whether a folder is out of reach, or has only the log that SLURM opens before the job starts."""
    try:
        return all(entry.match(SLURM_LOG) for entry in folder.iterdir())
    except OSError:
        return True


def _record_of(folder: Path) -> Path:
    return cache_folder() / "job-folders" / hashlib.sha256(os.fsencode(folder.absolute())).hexdigest()[:24]


def _note(name: str) -> None:
    if folder := os.environ.get(NOTES_VARIABLE):
        with suppress(OSError):  # as on every other node
            Path(folder, name).touch()
