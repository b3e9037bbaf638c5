"""Work done ahead in threads, in bounded memory."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_order(work: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """Like `Executor.map`, which would take in all of `items` at once."""
    pool = ThreadPoolExecutor(threads, "svface-work")
    try:
        for pending in ahead((pool.submit(work, item) for item in items), 2 * threads):
            yield pending.result()
    finally:
        pool.shutdown(cancel_futures=True)


def ahead(items: Iterator[T], depth: int) -> Iterator[T]:
    """The same items, each taken `depth` turns early."""
    waiting = deque(itertools.islice(items, depth))
    for item in items:
        waiting.append(item)
        yield waiting.popleft()
    yield from waiting


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])
