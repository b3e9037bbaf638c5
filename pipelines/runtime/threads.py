"""Work done ahead in threads, in bounded memory."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_order(
    work: Callable[[T], R], items: Iterable[T], threads: int, per_task: int = 1
) -> Generator[R, None, None]:
    """Yield `work` of each item in order, from threads that take `per_task` at once where each is quick.

    Unlike `Executor.map`, it takes in few items at once.
    """
    pool = ThreadPoolExecutor(threads, "svface-work")
    try:
        submitted = (pool.submit(list, map(work, task)) for task in batched(items, per_task))
        for pending in ahead(submitted, 2 * threads):
            yield from pending.result()
    finally:
        pool.shutdown(cancel_futures=True)


def ahead(items: Iterator[T], depth: int) -> Iterator[T]:
    """Yield the same items, each taken `depth` turns early."""
    waiting = deque(itertools.islice(items, depth))
    for item in items:
        waiting.append(item)
        yield waiting.popleft()
    yield from waiting


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def in_order_within(
    budget: int, work: Callable[[T], R], items: Iterable[tuple[T, int]], threads: int, most_in_task: int = 64
) -> Generator[R, None, None]:
    """Yield `work` of each item in order, from threads. Each item comes with the bytes that it will take.

    Those under way take at most `budget` together, besides the one that was taken from `items` last.
    """
    pool, waiting = ThreadPoolExecutor(threads, "svface-work"), deque[tuple[Future[list[R]], int]]()
    try:
        for task, size in _tasks(items, most_in_task, budget // (2 * threads)):
            waiting.append((pool.submit(list, map(work, task)), size))
            while len(waiting) > 2 * threads or sum(size for _, size in waiting) > budget:
                yield from waiting.popleft()[0].result()
        for pending, _ in waiting:
            yield from pending.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _tasks(items: Iterable[tuple[T, int]], most: int, enough: int) -> Iterator[tuple[list[T], int]]:
    task, total = list[T](), 0
    for item, size in items:
        task.append(item)
        if (total := total + size) >= enough or len(task) == most:
            yield task, total
            task, total = [], 0
    yield task, total


def decoding_threads(asked: int | None, device_type: str) -> int:
    return asked or (4 if device_type == "cuda" else 1)
