"""Measures for how long some work keeps the interpreter lock from a training thread.

A thread that spins in Python on a core of its own can block only on the lock. So its blocked time counts
every thread that holds the lock, in Python or in an extension, and each hand-over too.
"""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

SCHEDULER_TIMES = Path("/proc/thread-self/schedstat")
MOST_QUEUED = 0.1  # share of the time. While the spinner is queued, it misses that the lock is taken


def can_measure() -> bool:
    return SCHEDULER_TIMES.exists() and len(os.sched_getaffinity(0)) > 1


@contextmanager
def spare_core() -> Iterator[int]:
    """Keep this thread, and the threads and processes that it starts, off one core."""
    spare, *others = cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    try:
        yield spare
    finally:
        os.sched_setaffinity(0, cores)


def locked_out_seconds(work: Callable[[], object], core: int) -> float | None:
    """Return for how long `work` held the lock, or None if other programs were using `core`."""
    is_done = False

    def spin() -> float | None:
        before = _clocks()
        while not is_done:
            pass
        wall, running, queued = (now - then for now, then in zip(_clocks(), before, strict=True))
        return wall - running - queued if queued < MOST_QUEUED * wall else None

    with ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, [core])) as pool:
        pool.submit(_clocks).result()
        spinning = pool.submit(spin)
        try:
            work()
        finally:
            is_done = True
        return spinning.result()


def _clocks() -> tuple[float, float, float]:
    queued = int(SCHEDULER_TIMES.read_text().split()[1]) / 1e9
    return time.perf_counter(), time.thread_time(), queued
