"""One job at a time in a folder, and the same folder on all its nodes."""

import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import InputError
from .files import DRAFT, make_folder, writing
from .job import Job
from .outages import OUTAGE_SECONDS, Patience
from .permissions import Sources, restrict
from .requeueing import remember_folder, wait_for_folder
from .run_files import LOCK

log = logging.getLogger(__name__)

OWNER = ".owner"
# What svface writes in each. A lock is empty, unless the file system has no locks: then it names a process.
CONTENTS = {LOCK: rb"\d+\n.+", OWNER: rb"process \d+ on .*"}
SUBMITTED = "slurm-[0-9]*.*"  # the files that `svface submit` puts in the folder
SECONDS_FOR_A_PROCESS = 2
SECONDS_FOR_A_NODE = 120  # NFS 4 keeps a dead node's locks for a lease of 90 s
SECONDS_TO_APPEAR = 70  # an NFS client may remember for a minute that a file is missing


def refuse_foreign(out: Path, kind: str, *, is_own: bool) -> None:
    """Refuse a folder that is not of a job's own `kind`, unless it holds only a job's bookkeeping."""
    with writing(out):
        if not is_own and out.exists() and not all(map(is_bookkeeping, out.iterdir())):
            raise InputError(f"{out}: already exists, and is not {kind}. Choose a new or empty folder.")


def is_bookkeeping(entry: Path) -> bool:
    """Whether it is a job's lock, log, script or draft."""
    return entry.name in (LOCK, OWNER) or entry.match(SUBMITTED) or bool(DRAFT.fullmatch(entry.name))


def require_own_lock(folder: Path) -> None:
    """Refuse a folder in which a file of the user's has one of the names in `CONTENTS`."""
    for name, pattern in CONTENTS.items():
        file, is_own = folder / name, True
        with suppress(OSError):  # it is absent, or whoever writes there explains it
            text = b"?" if file.is_symlink() or file.is_dir() else file.read_bytes().strip(b"\0")
            is_own = not text or bool(re.fullmatch(pattern, text, re.DOTALL))
        if not is_own:
            raise InputError(
                f"{file}: is not svface's, and would be lost. Move it, or choose another folder."
            )


@contextmanager
def locked(
    run: Path, job: Job, doing: str, sources: Sources = (), outage_seconds: float = OUTAGE_SECONDS
) -> Iterator[None]:
    """Hold a job's output folder, and keep it as private as `sources`.

    The lock dies with its process, so a killed job blocks nothing.
    """
    job.on_all(lambda: wait_for_folder(run, Patience(outage_seconds, job)))
    with ExitStack() as held:
        owner = job.on_main(lambda: held.enter_context(_own(run, doing)))
        job.on_main(lambda: held.enter_context(_private(run, sources)))
        job.on_all(lambda: _find(run, owner, job.rank))
        yield


@contextmanager
def _private(run: Path, sources: Sources) -> Iterator[None]:
    """The folder's own mode guards what is written meanwhile, and the files get theirs at the end."""
    denied = make_folder(run, sources)
    try:
        yield
    finally:
        with suppress(OSError):
            restrict(run.resolve(), denied)


@contextmanager
def _own(run: Path, doing: str) -> Iterator[str]:
    lock, host = FileLock(run / LOCK), socket.gethostname()
    owner = f"process {os.getpid()} on {host}\n{secrets.token_hex(8)}"
    require_own_lock(run)
    with writing(run):
        run.mkdir(parents=True, exist_ok=True)
        remember_folder(run)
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
