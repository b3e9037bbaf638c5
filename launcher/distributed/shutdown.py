"""Ends all ranks of a job together, with one message: that of the first failure."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, NoReturn

import psutil
from torch.distributed import DistError, Store

from ...pipelines.runtime.errors import FailedElsewhere, Stopped, SvfaceError
from .rank_environment import RankEnvironment
from .signals import STACK_SIGNAL
from .topology import Card, neighbours

VERDICT = "verdict"
GRACE = 3  # the seconds that a rank waits for another at each stage


class Verdict(NamedTuple):
    message: str
    exit_code: int = SvfaceError.exit_code
    rank: int | None = None
    """Whose error it is, unless the message says so."""
    silent: Sequence[int] = ()
    """Ranks that will not end by themselves."""


class Shutdown:
    """Any thread may call its methods. They exit without clean-up, which would wait for lost ranks."""

    def __init__(self, place: RankEnvironment, tell: Callable[[Verdict], None]) -> None:
        self.store: Store | None = None
        self.cards: Sequence[Card] = ()
        self._place, self._tell = place, tell
        self._begun, self._spoken = threading.Lock(), threading.Lock()
        self._own_message: str | None = None
        self._work_ended = threading.Event()

    def fail(self, error: SvfaceError) -> NoReturn:
        """For the error that ended this rank's work."""
        self._own_message = str(error)
        self._work_ended.set()
        if isinstance(error, FailedElsewhere):
            time.sleep(GRACE)  # that rank tells it better, and its verdict ends this one meanwhile
        self.end(
            Verdict(str(error), error.exit_code, None if isinstance(error, Stopped) else self._place.rank)
        )

    def end(self, verdict: Verdict) -> NoReturn:
        """If another rank has a verdict already, that one stands."""
        self._begun.acquire()
        if self.store is None:
            self._leave_alone(verdict)
        with self._at_the_latest(lambda: self._leave_alone(verdict), 5 * GRACE), suppress(DistError):
            verdict = Verdict(*json.loads(self.store.compare_set(VERDICT, "", json.dumps(verdict))))
            self._agree(self.store, verdict)
        self._leave_alone(verdict)

    def end_without_store(self, verdict: Verdict) -> NoReturn:
        self._begun.acquire()
        self._leave_alone(verdict)

    def name(self, rank: int) -> str:
        return f"Rank {rank} on {self.cards[rank].host}" if self.cards else f"Rank {rank}"

    @contextmanager
    def within(self, seconds: float, explain: Callable[[], str]) -> Iterator[None]:
        """End the job if the block, which may be stuck in a library, takes longer."""
        with self._at_the_latest(lambda: self.end(Verdict(explain())), seconds):
            yield

    def _agree(self, store: Store, verdict: Verdict) -> NoReturn:
        """No rank leaves before the message is out, as launchers then kill the rest."""
        first = 1 if 0 in verdict.silent else 0
        if self._place.rank != first:
            _wait_for(lambda: store.check(["told"]), 2 * GRACE)
        elif verdict.rank is not None or verdict.exit_code == Stopped.exit_code:
            self._work_ended.wait(GRACE - 1)  # it may be about to end in the same way
        if store.add("speakers", 1) == 1:
            self._speak(verdict)
            store.set("told", "")
        self._spoken.acquire(blocking=False)
        self._kill(verdict.silent)
        leave(store, self._place, len(verdict.silent))
        _exit(verdict.exit_code)

    def _leave_alone(self, verdict: Verdict) -> NoReturn:
        if self._place.speaks_for_rank_0:
            self._speak(verdict._replace(rank=None))
            self._kill(verdict.silent)
        else:
            time.sleep(GRACE)
        _exit(verdict.exit_code)

    def _speak(self, verdict: Verdict) -> None:
        if verdict.rank is not None and verdict.message != self._own_message:
            verdict = verdict._replace(message=f"{self.name(verdict.rank)}: {verdict.message}")
        if self._spoken.acquire(blocking=False):
            self._tell(verdict)

    def _kill(self, ranks: Sequence[int]) -> None:
        """Not every launcher would. The first rank left on each machine does it, after asking for stacks."""
        if not (ranks and self.cards):
            return
        local, silent = neighbours(self.cards, self._place.rank), [self.cards[rank] for rank in ranks]
        if next((card for card in local if card not in silent), None) != self.cards[self._place.rank]:
            return
        for numbers in (STACK_SIGNAL, signal.SIGCONT), (signal.SIGKILL,):
            for card in set(local) & set(silent):
                with suppress(psutil.Error):
                    # In another container the same number is another process.
                    if abs((process := psutil.Process(card.pid)).create_time() - card.started) < 2:
                        for number in numbers:
                            process.send_signal(number)
            time.sleep(0.2)

    @staticmethod
    @contextmanager
    def _at_the_latest(action: Callable[[], None], seconds: float) -> Iterator[None]:
        timer = threading.Timer(seconds, action)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


def leave(store: Store, place: RankEnvironment, lost: int = 0) -> None:
    """The store goes with rank 0, which so waits a little for the others to be done with it."""
    with suppress(DistError):
        store.add("left", 1)
        if place.rank == 0:
            _wait_for(lambda: store.add("left", 0) >= place.world_size - lost, GRACE)


def _wait_for(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def _exit(code: int) -> NoReturn:
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(code)
