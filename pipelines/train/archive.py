"""Keeps a finished run's model, thresholds and evaluations when the run is trained further."""

import json
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from ..checkpoints.history import owns_best
from ..runtime.files import atomic, move_aside, numbered_names, sync
from ..runtime.permissions import copy_access
from ..runtime.run_files import BEST, CONFIG, EARLIER, METRICS, REPORT, RESULTS

log = logging.getLogger(__name__)


def archive_results(run: Path) -> None:
    """Move the results to `earlier/step-N`, which is then a finished run without checkpoints.

    A call that was killed is completed by the next.
    """
    names = [path.relative_to(run) for pattern in RESULTS for path in run.glob(pattern)]
    names = [name for name in names if name.parent.name != BEST or owns_best(run)]
    if names in ([], [Path(REPORT)]):  # a report alone is of the metrics, which stay
        (run / REPORT).unlink(missing_ok=True)
        return
    candidates = numbered_names(run / EARLIER / f"step-{_last_step(run / METRICS):09}")
    archive = next(each for each in candidates if not any(os.path.lexists(each / name) for name in names))
    archive.mkdir(parents=True, exist_ok=True)
    for record in CONFIG, METRICS:
        if (run / record).exists():
            with atomic(archive / record) as draft:
                shutil.copyfile(run / record, draft)
                copy_access(run / record, draft)
    for name in names:
        if name.parent.name:
            (archive / name.parent).mkdir(exist_ok=True)
            copy_access(run / name.parent, archive / name.parent)
        move_aside(run / name, archive / name)
    sync(archive)
    log.info("The run's results so far, with their thresholds and scores, are now in %s.", archive)


def predecessor(run: Path, result: Path) -> Path | None:
    """Return the newest archived file that `result` succeeds, unless that has been written since."""
    if result.exists() or not result.is_relative_to(run):
        return None
    archives = sorted((run / EARLIER).glob("step-*"), reverse=True)
    return next(filter(os.path.exists, (archive / result.relative_to(run) for archive in archives)), None)


def _last_step(metrics: Path) -> int:
    """Return the step that the results are of. The checkpoint that the run resumes from may be older."""
    step = 0
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError), metrics.open("rb") as lines:
        for line in lines:
            step = int(json.loads(line)["step"])
    return step
