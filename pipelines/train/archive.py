"""Keeps a finished run's model, thresholds and evaluations when the run is trained further."""

import json
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from ..runtime.files import numbered_names, sync
from ..runtime.run_files import CONFIG, EARLIER, METRICS, REPORT, RESULTS

log = logging.getLogger(__name__)


def archive_results(run: Path) -> None:
    """Move the results to `earlier/step-N`, which is then a finished run without checkpoints.

    A call that was killed is completed by the next.
    """
    names = [path.relative_to(run) for pattern in RESULTS for path in run.glob(pattern)]
    if names in ([], [Path(REPORT)]):  # a report alone is of the metrics, which stay
        (run / REPORT).unlink(missing_ok=True)
        return
    candidates = numbered_names(run / EARLIER / f"step-{_last_step(run / METRICS):09}")
    archive = next(each for each in candidates if not any(os.path.lexists(each / name) for name in names))
    archive.mkdir(parents=True, exist_ok=True)
    for record in CONFIG, METRICS:
        with suppress(FileNotFoundError):
            shutil.copy(run / record, archive / record)
    for name in names:
        (archive / name).parent.mkdir(exist_ok=True)
        (run / name).rename(archive / name)
    sync(archive)
    log.info("The run's results so far, with their thresholds and scores, are now in %s.", archive)


def _last_step(metrics: Path) -> int:
    """Return the step that the results are of. The checkpoint that the run resumes from may be older."""
    step = 0
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError), metrics.open("rb") as lines:
        for line in lines:
            step = int(json.loads(line)["step"])
    return step
