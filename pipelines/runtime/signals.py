"""Lets work finish or clean up before a signal ends a process that has no handler for it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


@contextmanager
def children_shielded() -> Iterator[None]:
    """Keep stop signals from the programs, such as compilers, that this thread starts in the block.

    SLURM and terminals signal every process of a job, and a killed compiler would fail the step that is to
    be saved. This process still gets the signals, through its other threads.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # new threads and processes inherit it
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def signals_postponed(can_wait: Callable[[], bool]) -> Iterator[list[int]]:
    """Yield the signals that have come. The first takes its usual effect when the block has ended.

    Unless `can_wait`, and at a second Ctrl-C, an exception ends the block at once.
    """
    received: list[int] = []
    usual = signal.SIG_DFL, signal.default_int_handler
    possible = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: handler for number in possible if (handler := signal.getsignal(number)) in usual}

    def receive(number: int, _: object) -> None:
        received.append(number)
        if not can_wait() or received.count(signal.SIGINT) > 1:
            raise SystemExit(128 + number)

    ended = threading.Event()
    try:
        threading.Thread(target=ended.wait, daemon=True).start()  # it takes them in `children_shielded`
        for number in handlers:
            signal.signal(number, receive)
        yield received
    finally:
        ended.set()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
