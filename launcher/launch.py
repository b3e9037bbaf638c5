"""Runs a job's work in this process, or on several ranks of this machine."""

from __future__ import annotations

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..pipelines.runtime.errors import InputError, SvfaceError
from .signals import on_stop_signal

if TYPE_CHECKING:
    from ..pipelines.runtime.job import Job

T = TypeVar("T")

WORK, RESULT, FAILURE, STOP, STORE = "work", "result", "failure", "stop", "store"
SECONDS_TO_FOLLOW = 3  # how long the other ranks get to end by themselves after one has failed


def launch(work: Callable[[Job], T], nproc: int = 1) -> T:
    """Return rank 0's result, or raise the first failure. For several ranks `work` must be picklable."""
    if nproc > 1:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError(
                "--nproc: a launcher has started the ranks already (WORLD_SIZE is set). Drop --nproc."
            )
        with tempfile.TemporaryDirectory(prefix="svface-") as folder:
            return _on_local_ranks(work, nproc, Path(folder))
    stop = threading.Event()
    with on_stop_signal(stop.set):
        from .rank import run_as_rank  # torch takes seconds to load, and a launcher of others never needs it

        return run_as_rank(work, stop.is_set)


def _on_local_ranks(work: Callable[[Job], T], nproc: int, folder: Path) -> T:
    """The ranks meet in a private folder, so two jobs on one machine cannot collide."""
    (folder / WORK).write_bytes(pickle.dumps(work))
    ended: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()
    ranks: list[subprocess.Popen[bytes]] = []
    # A file, unlike a signal, also reaches a rank that is still starting.
    with on_stop_signal((folder / STOP).touch):
        try:
            for rank in range(nproc):
                ranks.append(_start(rank, nproc, folder))
                threading.Thread(target=lambda r=rank: ended.put((r, ranks[r].wait())), daemon=True).start()
            failed = _first_failed(ended, nproc)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
    if failed is None:
        return pickle.loads((folder / RESULT).read_bytes())
    rank, code = failed
    if code < 0:
        hint = " That often means too little memory." if code == -signal.SIGKILL else ""
        raise SvfaceError(f"Rank {rank} was killed by {signal.Signals(-code).name}.{hint}")
    if (folder / FAILURE).exists():
        raise pickle.loads((folder / FAILURE).read_bytes())
    raise SvfaceError(f"Rank {rank} ended with exit code {code}.")


def _first_failed(ended: queue.SimpleQueue[tuple[int, int]], nproc: int) -> tuple[int, int] | None:
    failed = None
    for _ in range(nproc):
        try:
            rank, code = ended.get(timeout=SECONDS_TO_FOLLOW if failed else None)
        except queue.Empty:
            break
        if code and not failed:
            failed = rank, code
    return failed


def _start(rank: int, nproc: int, folder: Path) -> subprocess.Popen[bytes]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // nproc))}
    if sys.platform == "linux":
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": nproc, "LOCAL_WORLD_SIZE": nproc}
    return subprocess.Popen(
        # -P keeps the user's folder, which may hold its own modules, off sys.path.
        [sys.executable, "-P", "-m", f"{__package__}.worker", folder],
        env=defaults | dict(os.environ) | {name: str(value) for name, value in place.items()},
        stdin=subprocess.PIPE,  # it closes when this process dies, and the rank then follows
    )
