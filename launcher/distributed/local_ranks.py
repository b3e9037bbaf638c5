"""Starts and supervises the ranks of `--nproc`."""

from __future__ import annotations

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ...pipelines.runtime.errors import InputError, Stopped, SvfaceError
from ...pipelines.runtime.temporary import temporary_folder
from .addresses import listen
from .rank_environment import RankEnvironment
from .signals import hold_stop_signals, on_stop_signal, release_stop_signals

if TYPE_CHECKING:
    from ...pipelines.runtime.job import Job

T = TypeVar("T")

WORK, RESULT, FAILURE, STACKS = "work", "result", "failure", "stacks"
ERRORS = {kind.exit_code: kind for kind in (SvfaceError, InputError, Stopped)}


def on_local_ranks(work: Callable[[Job], T], nproc: int) -> T:
    """Run `work` in `nproc` new processes, and return rank 0's result.

    The ranks use a free port and report to a private folder, so that jobs cannot collide.
    """
    ranks: list[subprocess.Popen[bytes]] = []
    ended: queue.SimpleQueue[tuple[int, int] | None] = queue.SimpleQueue()

    def ask_to_stop() -> None:
        for process in ranks:
            process.terminate()

    with temporary_folder() as name:
        folder, first = Path(name), listen(RankEnvironment("svface", world_size=nproc, ports=(0,)))
        others = [replace(first, rank=rank, local_rank=rank, listener=None) for rank in range(1, nproc)]
        write_work(folder, [first, *others], work)
        try:
            hold_stop_signals()  # the ranks inherit that, so no signal can kill one that is still starting
            for rank_env in first, *others:
                ranks.append(start_rank(rank_env, folder))
                threading.Thread(
                    target=lambda r=rank_env.rank: ended.put((r, ranks[r].wait())), daemon=True
                ).start()
            with on_stop_signal(ask_to_stop, lambda: ended.put(None)):
                for _ in range(nproc):
                    if (outcome := ended.get()) is None:
                        raise KeyboardInterrupt
                    if outcome[1]:
                        raise failure_of(folder, *outcome)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
            release_stop_signals()
        return pickle.loads((folder / RESULT).read_bytes())


def write_work(folder: Path, rank_envs: Sequence[RankEnvironment], work: Callable[[Job], object]) -> None:
    (folder / WORK).write_bytes(pickle.dumps((rank_envs, pickle.dumps(work))))


def start_rank(rank_env: RankEnvironment, folder: Path, **options: Any) -> subprocess.Popen[bytes]:
    sockets = [] if rank_env.listener is None else [rank_env.listener]
    try:
        return subprocess.Popen(
            # -P keeps the user's folder, which may hold its own modules, off sys.path.
            [sys.executable, "-P", "-m", f"{__package__}.worker", folder, str(rank_env.rank)],
            stdin=subprocess.PIPE,  # it closes when this process dies, and the rank then stops
            pass_fds=sockets,
            **options,
        )
    finally:
        for descriptor in sockets:
            os.close(descriptor)


def failure_of(folder: Path, rank: int, code: int) -> SvfaceError:
    """Return the error behind a rank's exit code. No rank exits by itself before the cause is written."""
    if (folder / FAILURE).exists():
        error = pickle.loads((folder / FAILURE).read_bytes())
        # A rank that gave no answer was asked for the stacks of its threads. The main thread's is last.
        _, asked, stack = (
            (folder / STACKS).read_text(errors="replace").rpartition("(most recent call first):\n")
        )
        return type(error)(f"{error}\nIts stack {asked}{stack.rstrip()}") if asked else error
    if code < 0:
        hint = " That often means too little memory." if code == -signal.SIGKILL else ""
        return SvfaceError(f"Rank {rank} was killed by {signal.Signals(-code).name}.{hint}")
    return ERRORS.get(code, SvfaceError)(f"Rank {rank} ended with exit code {code}.")
