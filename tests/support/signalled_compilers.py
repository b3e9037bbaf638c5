"""Takes a training step with each of svface's compilers: `python -m support.signalled_compilers DATA`.

As under SLURM, each program that a step starts gets every stop signal, and the rank gets SIGUSR1. It prints,
for each compiler, how the step ran, the programs that it started, and the signals that the rank heard later.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from unittest import mock

import torch
import torch._inductor.config
from torch import nn

from support.training import CPU, configured
from svface.launcher.distributed.signals import on_stop_signal
from svface.pipelines.recognize.run import open_task
from svface.pipelines.runtime.job import Job
from svface.pipelines.runtime.signals import STOP_SIGNALS
from svface.pipelines.train.caller import borrowed_process
from svface.pipelines.train.trainer import Trainer

COMPILERS = "triton", "inductor", "cpp"
asked_to_stop = threading.Event()


def is_heard(number):
    asked_to_stop.clear()
    os.kill(os.getpid(), number)
    return asked_to_stop.wait(10)


def compile_a_kernel_of_the_head(*_):
    """For an H100, which needs no card."""
    from support.triton_cards import card, stepper

    with card(90):
        stepper(100, 1.0, torch.bfloat16)()


def step_with(compiler, data, job):
    config = configured(data, "-", f"train.compile={compiler == 'inductor'}")
    programs, start = set(), subprocess.Popen.__init__

    def start_and_signal(process, command, *arguments, **options):
        start(process, command, *arguments, **options)
        programs.add(Path(command[0]).name if "-o" in command else "")
        for number in STOP_SIGNALS:
            process.send_signal(number)
        assert is_heard(signal.SIGUSR1), f"SIGUSR1 was lost while {command[0]} ran"

    task = open_task(config, job)
    task.network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 8, bias=False), nn.ReLU())
    if compiler == "triton":
        task.network.register_forward_hook(compile_a_kernel_of_the_head)
    with (
        closing(Trainer(task, config, job)) as trainer,
        closing(task.batches(12, 0)) as batches,
        mock.patch.object(subprocess.Popen, "__init__", start_and_signal),
        mock.patch("partial_fc.head.worth_building", lambda *_: compiler == "cpp"),
    ):
        assert trainer.step(batches).applied
    return {"mode": trainer.engine.mode, "programs": sorted(filter(None, programs))}


def main(data):
    found = {}
    # Fewer and smaller builds than Inductor would make.
    torch._inductor.config.cpp.simdlen, torch._inductor.config.cpp.vec_isa_ok = 1, False
    torch._inductor.config.cpp_cache_precompile_headers = False

    with on_stop_signal(asked_to_stop.set), borrowed_process(Job(device=CPU)) as job:
        for compiler in COMPILERS:
            found[compiler] = step_with(compiler, data, job)
            # SIGUSR1 first, since at any of the others LLVM would give all the signals back.
            numbers = sorted(STOP_SIGNALS, key=lambda number: number != signal.SIGUSR1)
            found[compiler]["heard"] = [number.name for number in numbers if is_heard(number)]
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
