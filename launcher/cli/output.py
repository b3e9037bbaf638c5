"""Results go to standard output, and everything else to standard error."""

import errno
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress

from ...pipelines.runtime.errors import SvfaceError
from ..distributed.rank_environment import own_rank
from ..entry_points import plain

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


class Printout:
    """What a command returns: its result for --json, and the same in `lines`.

    Args:
        kept: the lines only sum up what is in files, so the command has succeeded even if they are lost.
        failure: is raised once the result is printed.
    """

    def __init__(
        self, result: object, *lines: str, kept: bool = False, failure: Exception | None = None
    ) -> None:
        self.result, self.lines, self.kept, self.failure = result, lines, kept, failure

    def show(self, as_json: bool) -> None:
        """Print it once, however many ranks another launcher has started."""
        try:
            if own_rank() == 0:
                say(json.dumps(plain(self.result)) if as_json else "\n".join(self.lines))
                sys.stdout.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again as it exits
            if error.errno != errno.EPIPE and (as_json or not self.kept):
                raise SvfaceError(
                    f"The result cannot be written to standard output ({error.strerror}). Send it elsewhere."
                ) from error
        # If another rank exited first, a launcher would kill rank 0 before it has printed.
        if self.failure and (own_rank() == 0 or isinstance(self.failure, SvfaceError)):
            raise self.failure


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
