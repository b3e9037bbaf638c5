"""Starts and supervises ranks on this machine, for `--nproc` and for the trials of `svface tune`."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ...pipelines.runtime.errors import InputError, Stopped, SvfaceError
from ...pipelines.runtime.job import Job
from ...pipelines.runtime.temporary import temporary_folder
from .addresses import listen
from .rank_environment import RankEnvironment
from .signals import hold_stop_signals, on_stop_signal, release_stop_signals
from .timeouts import POLL_SECONDS

T = TypeVar("T")

WORK, RESULT, FAILURE, STACKS = "work", "result", "failure", "stacks"
ERRORS = {kind.exit_code: kind for kind in (SvfaceError, InputError, Stopped)}


def on_local_ranks(work: Callable[[Job], T], nproc: int) -> T:
    """Run `work` in `nproc` new processes, and return rank 0's result."""
    rank_envs, interrupted = local_environments(RankEnvironment(world_size=nproc), nproc), threading.Event()
    hold_stop_signals()  # the ranks inherit that, so no signal can kill one that is still starting
    try:
        with started_ranks(work, rank_envs) as ranks, on_stop_signal(ranks.terminate, interrupted.set):
            while not ranks.have_ended():
                if interrupted.wait(POLL_SECONDS):
                    raise KeyboardInterrupt
            if error := ranks.failure():
                raise error
            return ranks.result()
    finally:
        release_stop_signals()


def local_environments(rank_0: RankEnvironment, count: int) -> list[RankEnvironment]:
    """Return the environments of a new job's first `count` ranks. A free port keeps jobs from colliding."""
    first = listen(replace(rank_0, launcher="svface", ports=(0,)))
    return [first, *(replace(first, rank=rank, local_rank=rank, listener=None) for rank in range(1, count))]


@dataclass(frozen=True)
class LocalRanks:
    """The processes of the ranks that this one has started, and the private folder that they report to."""

    folder: Path
    processes: dict[int, subprocess.Popen[bytes]]

    def terminate(self) -> None:
        for process in self.processes.values():
            process.terminate()

    def have_ended(self) -> bool:
        """Return whether all ranks have succeeded, or one has failed."""
        codes = [process.poll() for process in self.processes.values()]
        return any(codes) or None not in codes

    def result(self) -> Any:
        return pickle.loads((self.folder / RESULT).read_bytes())

    def failure(self) -> SvfaceError | None:
        """Return the error behind a failed rank's exit code, or None if no rank has failed."""
        for rank, process in self.processes.items():
            if code := process.poll():
                return self.reported() or _exit_error(rank, code)
        return None

    def reported(self) -> SvfaceError | None:
        """Return the error that the ranks have written, if any. None exits by itself before that."""
        if not (self.folder / FAILURE).exists():
            return None
        error = pickle.loads((self.folder / FAILURE).read_bytes())
        # A rank that gave no answer was asked for the stacks of its threads. The main thread's is last.
        stacks = (self.folder / STACKS).read_text(errors="replace")
        _, asked, stack = stacks.rpartition("(most recent call first):\n")
        return type(error)(f"{error}\nIts stack {asked}{stack.rstrip()}") if asked else error


@contextmanager
def started_ranks(
    work: Callable[[Job], object],
    rank_envs: Sequence[RankEnvironment],
    *,
    own_sessions: bool = False,
    output: int | None = None,
) -> Iterator[LocalRanks]:
    """Start a process for each environment, and kill what is left of them afterwards."""
    with temporary_folder() as folder:
        ranks = LocalRanks(Path(folder), {})
        by_rank = {rank_env.rank: rank_env for rank_env in rank_envs}
        (ranks.folder / WORK).write_bytes(pickle.dumps((by_rank, pickle.dumps(work))))
        try:
            for rank, rank_env in by_rank.items():
                sockets = [] if rank_env.listener is None else [rank_env.listener]
                ranks.processes[rank] = subprocess.Popen(
                    # -P keeps the user's folder, which may hold its own modules, off sys.path.
                    [sys.executable, "-P", "-m", f"{__package__}.worker", folder, str(rank)],
                    stdin=subprocess.PIPE,  # it closes when this process dies, and the rank then stops
                    stdout=output,
                    stderr=output,
                    pass_fds=sockets,
                    start_new_session=own_sessions,
                )
                for descriptor in sockets:
                    os.close(descriptor)
            yield ranks
        finally:
            for process in ranks.processes.values():
                if own_sessions:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)  # with the compilers that it has started
                process.kill()
                process.communicate()


def _exit_error(rank: int, code: int) -> SvfaceError:
    if code < 0:
        hint = " That often means too little memory." if code == -signal.SIGKILL else ""
        return SvfaceError(f"Rank {rank} was killed by {signal.Signals(-code).name}.{hint}")
    return ERRORS.get(code, SvfaceError)(f"Rank {rank} ended with exit code {code}.")
