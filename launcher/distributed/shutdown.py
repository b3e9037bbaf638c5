"""Shuts down all ranks of a job together, with one message: that of the first failure."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple, NoReturn

import psutil
from torch.distributed import DistError, Store

from ...pipelines.runtime.errors import FailedElsewhere, Stopped, SvfaceError
from .rank_environment import RankEnvironment
from .signals import STACK_SIGNAL
from .timeouts import POLL_SECONDS
from .topology import RankInfo, neighbours

EXIT_REASON = "exit_reason"
GRACE = 3  # the seconds that a rank waits for another at each stage


class ExitReason(NamedTuple):
    message: str
    exit_code: int = SvfaceError.exit_code
    rank: int | None = None
    """The rank whose error it is, unless the message says so."""
    silent: Sequence[int] = ()
    """Ranks that will not end by themselves."""


def print_reason(reason: ExitReason) -> None:
    print(reason.message, file=sys.stderr, flush=True)


class Shutdown:
    """Ends a job on all ranks, with its cause printed once.

    Any thread may call its methods. They exit without clean-up, which would wait for lost ranks.
    """

    def __init__(
        self, rank_env: RankEnvironment, report: Callable[[ExitReason], None] = print_reason
    ) -> None:
        self.store: Store | None = None
        self.topology: Sequence[RankInfo] = ()
        self._rank_env, self._report = rank_env, report
        self._begun, self._reported = threading.Lock(), threading.Lock()
        self._own_message: str | None = None
        self._work_ended = threading.Event()

    def fail(self, error: SvfaceError) -> NoReturn:
        """End the job for the error that ended this rank's work."""
        self._own_message = str(error)
        self._work_ended.set()
        if isinstance(error, FailedElsewhere):
            time.sleep(GRACE)  # the failed rank has the full error, and will end this one meanwhile
        at_fault = None if isinstance(error, Stopped) else self._rank_env.rank
        self.end(ExitReason(str(error), error.exit_code, at_fault))

    def end(self, reason: ExitReason) -> NoReturn:
        """End the job on all ranks for `reason`.

        If another rank has given a reason already, that one stands.
        """
        self._begun.acquire()
        if self.store is None:
            self._leave_alone(reason)
        with _with_deadline(lambda: self._leave_alone(reason), 5 * GRACE), suppress(DistError):
            reason = ExitReason(*json.loads(self.store.compare_set(EXIT_REASON, "", json.dumps(reason))))
            self._report_and_exit(self.store, reason)
        self._leave_alone(reason)

    def end_without_store(self, reason: ExitReason) -> NoReturn:
        self._begun.acquire()
        self._leave_alone(reason)

    def name(self, rank: int) -> str:
        return f"Rank {rank} on {self.topology[rank].host}" if self.topology else f"Rank {rank}"

    def within(self, seconds: float, explain: Callable[[], str]) -> AbstractContextManager[None]:
        """End the job if the block, which may be stuck in a library, takes longer."""
        return _with_deadline(lambda: self.end(ExitReason(explain())), seconds)

    def _report_and_exit(self, store: Store, reason: ExitReason) -> NoReturn:
        """Have one rank print the reason, and exit.

        No rank leaves before that, as launchers then kill the rest.
        """
        first = 1 if 0 in reason.silent else 0
        if self._rank_env.rank != first:
            _wait_for(lambda: store.check(["reported"]), 2 * GRACE)
        elif reason.rank is not None or reason.exit_code == Stopped.exit_code:
            self._work_ended.wait(GRACE - 1)  # it may be about to end in the same way
        if store.add("reporters", 1) == 1:
            self._report_once(reason)
            store.set("reported", "")
        self._reported.acquire(blocking=False)
        self._kill(reason.silent)
        leave(store, self._rank_env, len(reason.silent))
        _exit(reason.exit_code)

    def _leave_alone(self, reason: ExitReason) -> NoReturn:
        if self._rank_env.reports_for_rank_0:
            self._report_once(reason._replace(rank=None))
            self._kill(reason.silent)
        else:
            time.sleep(GRACE)
        _exit(reason.exit_code)

    def _report_once(self, reason: ExitReason) -> None:
        if reason.rank is not None and reason.message != self._own_message:
            reason = reason._replace(message=f"{self.name(reason.rank)}: {reason.message}")
        if self._reported.acquire(blocking=False):
            self._report(reason)

    def _kill(self, ranks: Sequence[int]) -> None:
        """Kill the silent ranks, since not every launcher would.

        The first rank left on each machine does it, after asking for stacks.
        """
        if not (ranks and self.topology):
            return
        local = neighbours(self.topology, self._rank_env.rank)
        silent = [self.topology[rank] for rank in ranks]
        if next((info for info in local if info not in silent), None) != self.topology[self._rank_env.rank]:
            return
        for numbers in (STACK_SIGNAL, signal.SIGCONT), (signal.SIGKILL,):
            for info in set(local) & set(silent):
                with suppress(psutil.Error):
                    # In another container the same number is another process.
                    if abs((process := psutil.Process(info.pid)).create_time() - info.started) < 2:
                        for number in numbers:
                            process.send_signal(number)
            time.sleep(0.2)


@contextmanager
def _with_deadline(action: Callable[[], None], seconds: float) -> Iterator[None]:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def leave(store: Store, rank_env: RankEnvironment, lost: int = 0) -> None:
    """Sign off from the store.

    Rank 0 hosts the store, so it waits a little for the others to finish with it.
    """
    with suppress(DistError):
        store.add("left", 1)
        if rank_env.rank == 0:
            _wait_for(lambda: store.add("left", 0) >= rank_env.world_size - lost, GRACE)


def _wait_for(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def _exit(code: int) -> NoReturn:
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(code)
