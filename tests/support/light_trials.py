"""Trials that need no DeepSpeed: `python -m support.light_trials NPROC EVENT...` prints how each ended.

The event happens to the last rank. Each rank leaves a file `pid-*` in the current folder.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from svface.launcher.distributed import trials
from svface.pipelines.diagnostics.tune.trial import Trial

COMMAND = [sys.executable, "-m", "support.light_trials"]


def hang():
    """With a child, as a compiler would be."""
    Path(f"pid-{subprocess.Popen(['sleep', '3600']).pid}").touch()
    Path("hung").touch()
    time.sleep(3600)


EVENTS = {
    "none": lambda: None,
    "full": lambda: torch.empty(1 << 60, dtype=torch.uint8),
    "raise": lambda: 1 / 0,
    "crash": lambda: os.kill(os.getpid(), signal.SIGABRT),
    "hang": hang,
}


def work(trial, job):
    Path(f"pid-{os.getpid()}").touch()
    job.gather(None)
    if job.rank == job.world_size - 1:
        EVENTS[trial.changes["event"]]()
    return "ok", job.sum(torch.tensor(job.rank + 1)).item()


def main(nproc, *events):
    def search(_, run):
        return [run(Trial({"event": event}, 1), 1000)[:2] for event in events]

    # The limit passes as soon as a rank hangs, however slow the machine is.
    trials.monotonic = lambda: time.monotonic() + 2000 * Path("hung").exists()
    if outcomes := trials.with_trials(work, search, int(nproc)):
        print(json.dumps(outcomes))


if __name__ == "__main__":
    from support import light_trials  # under this name the ranks can import it

    light_trials.main(*sys.argv[1:])
