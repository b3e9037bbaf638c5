"""Results go to standard output, and everything else to standard error."""

import errno
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

from ...pipelines.runtime.errors import SvfaceError
from ..distributed.rank_environment import own_rank

MOST_LISTED = 20


@contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """Send to standard error what libraries and child processes print: DeepSpeed logs to standard output."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def show(result: dict[str, Any], as_json: bool, *lines: str, kept: bool = False) -> None:
    """Print the result once, however many ranks another launcher has started.

    `kept` lines only sum up what is in files, so the command has succeeded even if they cannot be printed.
    """
    if own_rank() != 0:
        return
    try:
        say(json.dumps(result) if as_json else "\n".join(lines))
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again as it exits
        if error.errno != errno.EPIPE and (as_json or not kept):
            raise SvfaceError(
                f"The result cannot be written to standard output ({error.strerror}). Send it elsewhere."
            ) from error


def say(text: str) -> None:
    print(text.encode(errors="backslashreplace").decode())  # a file's name need not be valid text


def listed(title: str, entries: Sequence[str]) -> list[str]:
    lines = [f"{title}: {len(entries) or 'none'}", *(f"  {entry}" for entry in entries[:MOST_LISTED])]
    if len(entries) > MOST_LISTED:
        lines.append(f"  ... and {len(entries) - MOST_LISTED:,} more; --json lists them")
    return lines


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a table with names in the first column, and figures aligned to the right."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(title, justify="right" if index else "left") for index, title in enumerate(titles)]
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*row)
    console = Console(width=200, color_system=None, markup=False)
    with console.capture() as text:
        console.print(grid)
    return text.get().rstrip()
