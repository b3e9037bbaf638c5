"""A job that needs no DeepSpeed, for tests of launchers: `python -m support.light_job PLOT [NPROC]`.

A plot is `steps`, or an event and the rank that it happens to, as in `raise:1`. Each rank leaves a file
`pid-RANK` in the current folder once it is stepping.
"""

import ctypes
import os
import signal
import sys
import time
from functools import partial
from itertools import count
from pathlib import Path

from svface.launcher.cli.output import Printout
from svface.launcher.distributed.launch import exit_with, launch
from svface.pipelines.runtime.errors import InputError, Stopped, SvfaceError

COMMAND = [sys.executable, "-m", "support.light_job"]


def work(plot, job):
    import torch

    event, _, victim = plot.partition(":")
    if event == "slow_start":
        job.on_main(partial(compute, float(os.environ["SVFACE_HANG_TIMEOUT"]) * 2))
    if event == "stuck_start":
        Path(f"pid-{job.rank}").write_text(str(os.getpid()))
        job.on_main(wait_for_ever)
    for step in count(1):
        with job.pulse.timed():
            if step == 3 and victim == str(job.rank):
                EVENTS[event]()
            waits = event == "endless" or (event == "until_told" and not Path("go").exists())
            stop, waits, ranks = job.sum(torch.tensor([job.should_stop(), waits, job.rank + 1])).tolist()
        if step == 1:
            Path(f".pid-{job.rank}").write_text(str(os.getpid()))
            Path(f".pid-{job.rank}").rename(f"pid-{job.rank}")
        if stop:
            job.on_all(partial(Path(f"saved-{job.rank}").write_text, str(step)))
            raise Stopped(f"Stopped at step {step}.")
        if step >= 5 and not waits:
            break
        time.sleep(0.02)
    own = {"threads": torch.get_num_threads(), "local": int(os.environ["LOCAL_WORLD_SIZE"])}
    return {"sum": ranks, "folder": Path.cwd().name, "ranks": job.gather(own | {"folder": Path.cwd().name})}


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def wait_for_ever():
    time.sleep(3600)


def hold_the_interpreter():
    ctypes.PyDLL(None).sleep(3600)


def refuse():
    raise InputError("some.file: is wrong. Mend it.")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_once():
    if not Path("died").exists():
        Path("died").touch()
        die()


EVENTS = {
    "raise": lambda: 1 / 0,
    "refuse": refuse,
    "die": die,
    "die_once": die_once,
    "spin": partial(compute, 3600),
    "hold": hold_the_interpreter,
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


def main(plot, nproc="1"):
    try:
        result = launch(partial(work, plot), int(nproc))
    except SvfaceError as error:
        exit_with(error)
    Printout(result).show(True)


if __name__ == "__main__":
    from support import light_job  # under this name the ranks of --nproc can import it

    light_job.main(*sys.argv[1:])
