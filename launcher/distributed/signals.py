"""Signals that ask a job to save and stop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...pipelines.runtime.signals import STOP_SIGNALS

STACK_SIGNAL = signal.SIGUSR2
INTERRUPTED = 128 + signal.SIGINT
SECONDS_TO_SAVE = 120  # for ranks that have lost their launcher
STOPPED_EARLY = "Stopped while starting, with nothing to save. Run the same command to resume."
LAUNCHER_PROGRAMS = {"deepspeed", "ds", "deepspeed.launcher.launch", "torchrun", "torch.distributed.run"}


def hold_stop_signals() -> None:
    """Keep stop signals pending until `on_stop_signal`. A process started meanwhile inherits that."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def release_stop_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextmanager
def on_stop_signal(
    ask_to_stop: Callable[[], None], quit_now: Callable[[], None] | None = None
) -> Iterator[None]:
    """Call `ask_to_stop` at each such signal, and `quit_now` at a second Ctrl-C.

    A thread calls them, since Python's handlers would wait for the main thread to return from a collective.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def listen() -> None:
        interrupted = False
        while number := os.read(reader, 1):
            if number[0] in STOP_SIGNALS:
                ask_to_stop()
            if number[0] == signal.SIGINT and quit_now:
                if interrupted:
                    quit_now()
                else:
                    with suppress(OSError):  # Ctrl-C also ends a `tee` that reads this
                        os.write(2, b"\nSaving and stopping. Press Ctrl-C again to quit at once.\n")
                interrupted = True
        os.close(reader)

    wakeup = signal.set_wakeup_fd(writer)
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    heeded = [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]
    handlers = {number: signal.signal(number, lambda *_: None) for number in heeded}
    release_stop_signals()
    threading.Thread(target=listen, daemon=True).start()  # now, or it would inherit the hold
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(wakeup)
        os.close(writer)


def follow_launcher(ask_to_stop: Callable[[], None]) -> None:
    """Call `ask_to_stop` if torchrun or the deepspeed command exits.

    Some signals kill them without being passed on.
    """
    import psutil

    launchers = []
    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            if {Path(word).name for word in process.cmdline()[:4]} & LAUNCHER_PROGRAMS:
                launchers.append(process.pid)

    def follow() -> None:
        with suppress(psutil.Error):  # one that ends while it is looked at
            while {process.pid for process in psutil.Process().parents()}.issuperset(launchers):
                time.sleep(1)
        ask_to_stop()

    threading.Thread(target=follow, daemon=True).start()
