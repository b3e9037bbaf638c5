"""For how long some work keeps the interpreter lock from a training thread."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SCHEDULER_TIMES = Path("/proc/thread-self/schedstat")


def locked_out_seconds(work: Callable[[], object]) -> float:
    """Run `work` in another thread while this one spins in Python, and give the time this one was blocked.

    A spinning thread can block only on the lock. So this counts every thread that holds it, in Python or in
    an extension, and each hand-over too. It leaves out work done without the lock, and waiting for a core.
    """
    done: list[object] = []
    with ThreadPoolExecutor(1) as pool:
        before = _blocked_seconds()
        running = pool.submit(work)
        running.add_done_callback(done.append)
        while not done:
            pass
        blocked = _blocked_seconds() - before
    running.result()
    return blocked


def _blocked_seconds() -> float:
    """A clock that runs while this thread is neither on a core nor queued for one."""
    queued = int(SCHEDULER_TIMES.read_text().split()[1]) / 1e9
    return time.perf_counter() - time.thread_time() - queued
