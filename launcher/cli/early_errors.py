"""Explains a mistyped path before the ranks start, which takes seconds."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ...pipelines.runtime.errors import InputError
from ...pipelines.runtime.files import expand_user
from ..distributed.rank_environment import read_rank_environment
from ..distributed.signals import release_stop_signals


def is_missing(path: str | Path) -> bool:
    """Return whether there is nothing at a path that is not a pattern of shards."""
    return not os.path.exists(expand_user(path)) and set(str(path)).isdisjoint("*{")  # noqa: PTH110


def require_existing(paths: Iterable[str | Path | None]) -> None:
    if missing := next(filter(is_missing, filter(None, paths)), None):
        raise InputError(f"{missing}: no such file or folder. Check the path.")


def refuse_missing(
    paths: Sequence[Path | None], out: Path | None = None, explain: Callable[[], None] | None = None
) -> None:
    """Refuse a missing path at once. `explain` raises the command's own error, in place of a general one.

    A job that resumes in `out`, or that a launcher has started, may be in an outage. Its ranks decide that.
    """
    is_by_hand = "SLURM_JOB_ID" not in os.environ and read_rank_environment(os.environ, "").launcher == "none"
    if is_by_hand and not (out and os.path.lexists(out)) and any(map(is_missing, filter(None, paths))):
        release_stop_signals()
        if explain:
            explain()
        else:
            require_existing(paths)
