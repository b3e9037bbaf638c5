"""Progress on standard error: a bar on a terminal, plain lines anywhere else."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

console = Console(stderr=True)
log = logging.getLogger(__name__)

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress(
    title: str,
    total: int | None,
    *,
    done: int = 0,
    show: bool = True,
    time_left: Callable[[], str] | None = None,
) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with each amount of work finished.

    `total` is None if unknown. A caller with its own `time_left` for the bar logs its own lines.
    """
    if show and console.is_terminal:
        columns = TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn()
        ending = TextColumn("{task.fields[left]}") if time_left else TimeRemainingColumn()
        with Progress(*columns, ending, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total, completed=done, left="")
            yield lambda amount: bar.update(task, advance=amount, left=time_left and time_left())
        return

    last_line, so_far = time.monotonic(), float(done)

    def advance(amount: float) -> None:
        nonlocal so_far, last_line
        so_far += amount
        if show and not time_left and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: %s%s", title, f"{so_far:,.0f}", "" if total is None else f" of {total:,}")

    yield advance


def tracked(items: Iterable[T], title: str, total: int | None = None, *, show: bool = True) -> Iterator[T]:
    """Yield the items, and show the progress through them."""
    with progress(title, total, show=show) as advance:
        for item in items:
            yield item
            advance(1)


@contextmanager
def working(title: str) -> Iterator[None]:
    """Show work that cannot be counted: a spinner on a terminal, plain lines anywhere else."""
    done, started = threading.Event(), time.monotonic()

    def say_so() -> None:
        while not console.is_terminal and not done.wait(SECONDS_BETWEEN_LINES):
            log.info("%s: %.0f s so far", title, time.monotonic() - started)

    threading.Thread(target=say_so, daemon=True).start()
    try:
        with console.status(title):
            yield
    finally:
        done.set()
