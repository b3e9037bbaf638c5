"""Runs a job's work: in this process, on several ranks of this machine, or as a rank of another launcher."""

import faulthandler
import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, TypeVar

from ...pipelines.runtime.errors import InputError, Stopped, SvfaceError
from ...pipelines.runtime.job import Job
from ...pipelines.runtime.libraries import require_torch
from .rank_environment import RankEnvironment, own_rank, read_rank_environment
from .signals import INTERRUPTED, STACK_SIGNAL, STOPPED_EARLY, follow_launcher, on_stop_signal
from .timeouts import Timeouts

T = TypeVar("T")

log = logging.getLogger(__name__)

GPU_DEVICE_FILES = "nvidia", "kfd", "dxg"  # NVIDIA's, AMD's and WSL's


def launch(work: Callable[[Job], T], nproc: int = 1, *, needs_torch: bool = True) -> T:
    """Return rank 0's result, or raise the first failure. For `nproc` ranks `work` must be picklable.

    Under another launcher each rank gets its own result, and a failure is printed once and exits them all.
    """
    quieten_torch()
    rank_env, stop = environment_for(nproc), threading.Event()
    if not needs_torch and nproc == 1 and rank_env.world_size == 1 and rank_env.launcher == "none":
        return _run_alone(work)
    require_torch("This command")
    if nproc > 1:
        from .local_ranks import on_local_ranks

        return on_local_ranks(work, nproc)
    if rank_env.launcher in ("deepspeed", "torchrun"):
        follow_launcher(stop.set)
    faulthandler.register(STACK_SIGNAL, file=2)
    with on_stop_signal(stop.set, _quit if rank_env.world_size == 1 else None):
        from .rank import run_as_rank  # torch takes seconds to load, and a launcher of others never needs it

        return run_as_rank(work, rank_env, stop.is_set)


def _run_alone(work: Callable[[Job], T]) -> T:
    """Run `work` in this process, which imports torch only if the work does."""
    stop, work_can_stop = threading.Event(), threading.Event()

    def should_stop() -> bool:
        work_can_stop.set()
        return stop.is_set()

    def ask_to_stop() -> None:
        stop.set()
        if not work_can_stop.is_set():
            with suppress(OSError):
                print(STOPPED_EARLY, file=sys.stderr, flush=True)
            os._exit(Stopped.exit_code)

    with on_stop_signal(ask_to_stop, _quit):
        try:
            return work(replace(Job.alone(), should_stop=should_stop))
        except MemoryError as error:
            raise SvfaceError(f"Out of memory ({error!r}). Check what else holds memory.") from error


def may_have_gpu() -> bool:
    """Return whether this job may have a GPU or expect one, which only torch can then check."""
    return bool(
        os.environ.get("SLURM_JOB_ID")
        or os.environ.get("CUDA_VISIBLE_DEVICES")
        or shutil.which("nvidia-smi")
        or any(name.startswith(GPU_DEVICE_FILES) for name in os.listdir("/dev"))  # noqa: PTH208
    )


def environment_for(nproc: int) -> RankEnvironment:
    """Return this process's rank environment, after checking that it may start `nproc` ranks."""
    Timeouts.from_environment()  # a mistake in them shows before anything starts
    rank_env = _own_environment()
    if rank_env.world_size == 1:
        _warn_of_idle_nodes(rank_env, nproc)
    elif nproc > 1:
        raise InputError(
            f"--nproc: {rank_env.world_size} ranks have been started already, and each would start a run "
            "of its own in the same folder. Drop --nproc, and have the launcher start one task per GPU."
        )
    return rank_env


def one_rank_per_gpu() -> int:
    """Return the count for `--nproc auto`: 1 on a CPU, or if another launcher has started the ranks."""
    if _own_environment().world_size > 1:
        return 1
    quieten_torch()
    import torch

    return torch.cuda.device_count() or 1


def exit_with(error: SvfaceError) -> NoReturn:
    """Print an error from `launch` or before it, and exit.

    Most likely every rank has it, and one prints it.
    """
    with suppress(InputError):
        if (rank_env := _own_environment()).world_size > 1:
            quieten_torch()
            from .rank import fail_as_rank

            fail_as_rank(error, rank_env)
    if own_rank() == 0:
        print(error, file=sys.stderr)
    leave_rank_0_time()
    sys.exit(error.exit_code)


def leave_rank_0_time() -> None:
    """Wait on the other ranks while rank 0 prints an error.

    A launcher kills all ranks once one has failed.
    """
    if own_rank():
        time.sleep(2)


def _own_environment() -> RankEnvironment:
    return read_rank_environment(os.environ, ascii([Path.cwd(), *sys.argv[1:]]))


def _warn_of_idle_nodes(rank_env: RankEnvironment, nproc: int) -> None:
    nodes, tasks = (os.environ.get(name, "") for name in ("SLURM_JOB_NUM_NODES", "SLURM_NTASKS"))
    more = (nodes.isdecimal() and int(nodes) > 1) or (nproc == 1 and tasks.isdecimal() and int(tasks) > 1)
    if more and rank_env.launcher == "none":
        log.warning(
            "This runs on %d rank(s) of this node alone, and SLURM has granted more. "
            "To use it all, put srun in front and drop --nproc.",
            nproc,
        )


def quieten_torch() -> None:
    """Lower torch's C++ log level.

    Call it before torch loads, or every rank logs stacks about a lost store.
    """
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")


def _quit() -> None:
    os._exit(INTERRUPTED)
