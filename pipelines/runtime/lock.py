"""One job at a time in a folder, and the same folder on all its nodes."""

import logging
import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import InputError
from .files import DRAFT, writing
from .job import Job

log = logging.getLogger(__name__)

LOCK, OWNER = ".lock", ".owner"
SUBMITTED = "slurm-[0-9]*.*"  # the log and the script that `svface submit` puts in the folder
SECONDS_FOR_A_PROCESS = 2
SECONDS_FOR_A_NODE = 120  # NFS 4 keeps a dead node's locks for a lease of 90 s
SECONDS_TO_APPEAR = 70  # an NFS client may remember for a minute that a file is missing


def is_unused(folder: Path) -> bool:
    """Whether it holds no more than a job leaves before its first result."""
    with writing(folder):
        entries = folder.iterdir() if folder.exists() else ()
        return all(
            entry.name in (LOCK, OWNER) or entry.match(SUBMITTED) or DRAFT.fullmatch(entry.name)
            for entry in entries
        )


@contextmanager
def locked(run: Path, job: Job, doing: str) -> Iterator[None]:
    """The lock dies with its process, so a killed job blocks nothing."""
    with ExitStack() as held:
        owner = job.on_main(lambda: held.enter_context(_own(run, doing)))
        job.on_all(lambda: _find(run, owner, job.rank))
        yield


@contextmanager
def _own(run: Path, doing: str) -> Iterator[str]:
    lock, host = FileLock(run / LOCK), socket.gethostname()
    owner = f"process {os.getpid()} on {host}\n{secrets.token_hex(8)}"
    with writing(run):
        run.mkdir(parents=True, exist_ok=True)
        holder = _read_owner(run).partition("\n")[0]
        elsewhere = holder and not holder.endswith(f" on {host}")
        if elsewhere:
            log.info("%s was last held by %s. Waiting for its lock, in case that node died.", run, holder)
        try:
            lock.acquire(SECONDS_FOR_A_NODE if elsewhere else SECONDS_FOR_A_PROCESS)
        except Timeout:
            raise InputError(
                f"{run}: another job is {doing} there{holder and f' ({holder})'}. Stop it, or set another "
                f"out. If its node has crashed, delete {run / LOCK}."
            ) from None
    try:
        with writing(run):
            (run / OWNER).write_text(owner)
        yield owner
    finally:
        with suppress(OSError):
            (run / OWNER).unlink()
        lock.release()


def _find(run: Path, owner: str, rank: int) -> None:
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while _read_owner(run) != owner:
        if time.monotonic() > deadline:
            raise InputError(
                f"{run}: is not the same folder for rank {rank} on {socket.gethostname()} as for rank 0, "
                "so nothing written there would be whole. Set out to a folder that all nodes share."
            )
        time.sleep(0.2)


def _read_owner(run: Path) -> str:
    try:
        return (run / OWNER).read_text(errors="replace")
    except OSError:
        return ""
