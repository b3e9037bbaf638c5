"""Runs the trials of `svface tune`, each on fresh ranks, which may crash or hang without ending the command.

Alone or under --nproc, one supervisor starts them all. Under another launcher each task supervises one rank,
and follows rank 0 through the rendezvous store. A supervisor holds no GPU and joins no process group.
"""

import itertools
import json
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic, sleep
from typing import TypeVar

import torch
from torch.distributed import DistError, HashStore, Store

from ...pipelines.diagnostics.tune.trial import Failure, Measurement, Runner, Trial
from ...pipelines.runtime.errors import Stopped, SvfaceError
from ...pipelines.runtime.hardware.out_of_memory import failed_allocation
from ...pipelines.runtime.job import Job
from .launch import environment_for
from .local_ranks import LocalRanks, local_environments, started_ranks
from .rank import join_ranks
from .rank_environment import RankEnvironment
from .shutdown import Shutdown, leave
from .signals import on_stop_signal
from .timeouts import JOIN, Timeouts
from .topology import own_info

T = TypeVar("T")
Work = Callable[[Trial, Job], Measurement]

POLL_SECONDS = 0.1
STOP = "stop"
STOPPED = "Stopped before anything was measured."


def with_trials(work: Work, search: Callable[[int, Runner], T], nproc: int = 1) -> T | None:
    """On rank 0, call `search` with the world size and a way to run `work`. Other ranks get None."""
    rank_env, stop = environment_for(nproc), threading.Event()
    with on_stop_signal(stop.set):
        if rank_env.world_size == 1:
            rank_env = RankEnvironment("svface", world_size=nproc) if nproc > 1 else rank_env
            return search(nproc, _Supervisor(work, rank_env, HashStore(), stop, nproc).run)
        shutdown = Shutdown(rank_env)
        try:
            rank_env, store, _ = join_ranks(
                rank_env, shutdown, Timeouts.from_environment().join, stop.is_set,
                claim=lambda _: (torch.device("cpu"), own_info(None)),
            )  # fmt: skip
        except SvfaceError as error:
            shutdown.fail(error)
        supervisor = _Supervisor(work, rank_env, store, stop)
        try:
            if rank_env.rank == 0:
                return supervisor.lead(search)
            supervisor.follow()
            return None
        except (SvfaceError, DistError) as error:  # here, since the ranks cannot rendezvous a second time
            if isinstance(error, SvfaceError) or rank_env.reports_for_rank_0:
                print(error if isinstance(error, SvfaceError) else "Rank 0 was lost.", file=sys.stderr)
            sys.exit(getattr(error, "exit_code", SvfaceError.exit_code))


class _Supervisor:
    """Starts this process's share of each trial's ranks. Other supervisors follow through `store`."""

    def __init__(
        self, work: Work, rank_env: RankEnvironment, store: Store, stop: threading.Event, local_ranks: int = 1
    ) -> None:
        self._work, self._store, self._stop, self._local_ranks = work, store, stop, local_ranks
        self._rank_env = replace(rank_env, listener=None, launcher_holds_store=False)
        self._turns = itertools.count()

    def lead(self, search: Callable[[int, Runner], T]) -> T:
        try:
            return search(self._rank_env.world_size, self.run)
        finally:
            self._store.set(f"trial/{next(self._turns)}", json.dumps(None))
            leave(self._store, self._rank_env)

    def run(self, trial: Trial, seconds: float) -> Measurement | Failure:
        turn, store, end = next(self._turns), self._store, monotonic() + seconds
        rank_envs = [self._rank_env]
        if self._rank_env.world_size > 1:
            rank_envs = local_environments(self._rank_env, self._local_ranks)
        store.set(f"trial/{turn}", json.dumps([trial, rank_envs[0].ports]))
        try:
            with self._started(trial, rank_envs) as ranks:
                while not ranks.have_ended():
                    if self._stop.is_set() or store.check([STOP]):
                        raise Stopped(STOPPED)
                    if store.check([f"failure/{turn}"]):
                        if error := ranks.reported():
                            return _as_failure(error)
                        return Failure(*json.loads(store.get(f"failure/{turn}")))
                    if monotonic() > end:
                        return Failure("timed out", f"It had not finished after {seconds:.0f} s.")
                    sleep(POLL_SECONDS)
                outcome = _as_failure(error) if (error := ranks.failure()) else ranks.result()
        finally:
            self._end_turn(turn)
        if isinstance(outcome, Failure) and outcome.exit_code == Stopped.exit_code:
            raise Stopped(STOPPED if self._stop.is_set() else outcome.message)
        return outcome

    def follow(self) -> None:
        store = self._store
        for turn in self._turns:
            self._wait_for(f"trial/{turn}")
            if not (order := json.loads(store.get(f"trial/{turn}"))):
                break
            rank_env = replace(self._rank_env, launcher="svface", ports=tuple(order[1]))
            with self._started(Trial(*order[0]), [rank_env]) as ranks:
                self._wait_for(f"over/{turn}", ranks.have_ended)
                if error := ranks.failure():
                    store.compare_set(f"failure/{turn}", "", json.dumps(_as_failure(error)))
            store.add(f"cleared/{turn}", 1)
        leave(store, self._rank_env)

    def _started(self, trial: Trial, rank_envs: list[RankEnvironment]) -> AbstractContextManager[LocalRanks]:
        output = subprocess.DEVNULL if trial.number else None  # they would repeat the first trial's warnings
        work = partial(_attempt, self._work, trial)
        return started_ranks(work, rank_envs, own_sessions=True, output=output)

    def _wait_for(self, key: str, or_until: Callable[[], bool] = lambda: False) -> None:
        while not (self._store.check([key]) or or_until()):
            if self._stop.is_set():
                self._store.set(STOP, "")
            sleep(POLL_SECONDS)

    def _end_turn(self, turn: int) -> None:
        """Wait until every supervisor has ended this trial. The next one needs the memory of its ranks."""
        self._store.set(f"over/{turn}", "")
        seconds, began = Timeouts.from_environment().join, monotonic()
        followers = self._rank_env.world_size - self._local_ranks
        while missing := followers - self._store.add(f"cleared/{turn}", 0):
            if monotonic() - began > seconds:
                raise SvfaceError(
                    f"No answer from {missing} of {self._rank_env.world_size} ranks for {seconds:g} s "
                    f"({JOIN}). Look for their errors, and check their nodes."
                )
            sleep(POLL_SECONDS)


def _attempt(work: Work, trial: Trial, job: Job) -> Measurement | Failure:
    with suppress(OSError):  # if the node runs out of memory, this is the process to kill
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        return work(trial, job)
    except Exception as error:
        if job.world_size > 1:
            raise  # the launcher ends the other ranks, and writes the cause
        if isinstance(error, SvfaceError):
            return _as_failure(error)
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        return _as_failure(SvfaceError(f"{cause}\n{traceback.format_exc().rstrip()}"))


def _as_failure(error: SvfaceError) -> Failure:
    summary = SvfaceError(str(error).partition("\n")[0])
    full = failed_allocation(summary) or "SIGKILL" in str(summary)
    return Failure("out of memory" if full else "failed", str(error), error.exit_code)
