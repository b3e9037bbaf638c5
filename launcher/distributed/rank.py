"""Turns this process into one rank of a job: its device, its threads, its process group and its watchdog."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from datetime import timedelta
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist

from ...pipelines.runtime.errors import Outage, Stopped, SvfaceError, first_line
from ...pipelines.runtime.gpus import gpu_fault, open_device
from ...pipelines.runtime.hardware.machine import set_kernel_caches
from ...pipelines.runtime.hardware.out_of_memory import OutOfMemory, failed_allocation
from ...pipelines.runtime.job import Job
from ...pipelines.runtime.requeueing import note_outage
from .addresses import interface_advice, locate
from .logs import start_logging
from .rank_environment import RankEnvironment
from .rendezvous import rendezvous
from .shutdown import ExitReason, Shutdown, print_reason
from .signals import STOPPED_EARLY
from .timeouts import JOIN, Timeouts
from .topology import RankInfo, check_devices, idle_gpus, named, neighbours, own_info, thread_share
from .watchdog import Watchdog

T = TypeVar("T")

log = logging.getLogger(__name__)

# The watchdog finds hangs. This is a last resort, and must outlast copying a data set.
COLLECTIVE_TIMEOUT = timedelta(hours=6)
SECONDS_TO_SHARE_ERROR = 20
NCCL_ADVICE = "With --gpus-per-task, add --gpu-bind=none. NCCL_DEBUG=INFO shows more than this:"


def run_as_rank(
    work: Callable[[Job], T],
    rank_env: RankEnvironment,
    signalled: Callable[[], bool],
    report: Callable[[ExitReason], None] = print_reason,
) -> T:
    """Set this process up as a rank, and run `work` on its job.

    A lone rank raises what `work` raises. Any other failure goes to `report`, on one rank, and exits.
    """
    start_logging(rank_env.rank)
    timeouts, shutdown = Timeouts.from_environment(), Shutdown(rank_env, report)
    if rank_env.world_size == 1:
        device, info = _claim_device(rank_env)
        shutdown.topology = [info]
        _share_machine(shutdown.topology, rank_env)
        with closing(Watchdog(dist.HashStore(), rank_env, shutdown, signalled, timeouts.hang)) as alone:
            result = _run_work(work, rank_env, device, alone)
    else:
        watchdog = None
        try:
            rank_env, store, device = join_ranks(rank_env, shutdown, timeouts.join, signalled)
            watchdog = Watchdog(store, rank_env, shutdown, signalled, timeouts.hang)
            check_devices(shutdown.topology)
            _share_machine(shutdown.topology, rank_env)
            _join_group(rank_env, store, device, shutdown, timeouts)
            result = _run_work(work, rank_env, device, watchdog)
            watchdog.finish()
        except SvfaceError as error:
            shutdown.fail(Stopped(STOPPED_EARLY) if signalled() and not watchdog else error)
        except BaseException as error:
            if watchdog and _is_lost_connection(error):
                watchdog.blame_lost_rank()
            cause, trace = first_line(traceback.format_exception_only(error)[0]), traceback.format_exc()
            shutdown.end(ExitReason(f"{shutdown.name(rank_env.rank)} failed: {cause}\n{trace.rstrip()}"))
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


def fail_as_rank(error: SvfaceError, rank_env: RankEnvironment) -> NoReturn:
    """Join the others only to exit with them, so that an error is printed once, whichever ranks have it."""
    shutdown = Shutdown(rank_env)
    with suppress(SvfaceError):
        join_ranks(rank_env, shutdown, SECONDS_TO_SHARE_ERROR, lambda: False)
    shutdown.fail(error)


def _run_work(
    work: Callable[[Job], T], rank_env: RankEnvironment, device: torch.device, watchdog: Watchdog
) -> T:
    """Run `work`, and explain a lack of memory if the work has no advice of its own."""
    try:
        return work(Job(rank_env.rank, rank_env.world_size, device, watchdog.should_stop, watchdog.heartbeat))
    except Outage:
        note_outage()
        raise
    except Exception as error:
        if isinstance(error, SvfaceError) or not (cause := failed_allocation(error)):
            raise
        raise OutOfMemory(
            f"Out of memory ({cause}). Check what else holds memory on {device}. "
            "In training, raise train.accumulate or lower train.batch."
        ) from error


def _claim_device(rank_env: RankEnvironment) -> tuple[torch.device, RankInfo]:
    """Open this rank's device, and describe the rank to the others.

    A rank whose GPU is unusable still joins the others, so that the cause is printed once and soon.
    """
    os.environ["LOCAL_RANK"] = str(rank_env.local_rank)
    device = open_device(rank_env.local_rank)
    set_kernel_caches()
    if device.type != "cuda":
        fault = gpu_fault(rank_env.local_rank)
        return device, own_info(None)._replace(fault=fault.message if fault else None)
    torch.backends.cudnn.benchmark = True
    return device, own_info(str(torch.cuda.get_device_properties(device).uuid))


def join_ranks(
    rank_env: RankEnvironment,
    shutdown: Shutdown,
    seconds: float,
    signalled: Callable[[], bool],
    claim: Callable[[RankEnvironment], tuple[torch.device, RankInfo]] = _claim_device,
) -> tuple[RankEnvironment, dist.Store, torch.device]:
    late = f"Not all {rank_env.world_size} ranks of {rank_env.launcher} joined within {seconds:g} s ({JOIN})."
    with shutdown.within(seconds, lambda: late):
        rank_env = locate(rank_env)
    device, info = claim(rank_env)
    try:
        store, topology = rendezvous(rank_env, info, seconds, signalled)
    except dist.DistError as error:
        raise SvfaceError(f"Rank 0 was lost during the rendezvous ({first_line(error)}).") from None
    shutdown.store = store
    if missing := [rank for rank, info in enumerate(topology) if not info]:
        raise SvfaceError(
            f"Of {rank_env.world_size} ranks, {named(missing)} did not join the rendezvous at "
            f"{rank_env.host} within {seconds:g} s. Look for their errors, and check MASTER_ADDR and the "
            f"firewall. If they are only slow to start, raise {JOIN}."
        )
    shutdown.topology = [info for info in topology if info]
    return rank_env, store, device


def _share_machine(topology: Sequence[RankInfo], rank_env: RankEnvironment) -> None:
    rank, local = rank_env.rank, len(neighbours(topology, rank_env.rank))
    os.environ["LOCAL_WORLD_SIZE"] = str(local)
    if torch.cuda.is_available() and (idle := idle_gpus(rank_env, local, torch.cuda.device_count())):
        log.warning(idle)
    if "OMP_NUM_THREADS" not in os.environ:
        granted = int(os.environ.get("SLURM_CPUS_PER_TASK") or torch.get_num_threads())
        torch.set_num_threads(min(thread_share(topology, rank), granted, torch.get_num_threads()))


def _join_group(
    rank_env: RankEnvironment, store: dist.Store, device: torch.device, shutdown: Shutdown, timeouts: Timeouts
) -> None:
    """Start the process group and try a collective.

    NCCL connects only then, and waits for ever on a wrong interface.
    """
    backend = "nccl" if device.type == "cuda" else "gloo"
    variable = f"{backend.upper()}_SOCKET_IFNAME"
    if len(neighbours(shutdown.topology, rank_env.rank)) == rank_env.world_size and sys.platform == "linux":
        for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
            os.environ.setdefault(name, "lo")
    # Libraries look for these, whoever the launcher was.
    os.environ.update(RANK=str(rank_env.rank), WORLD_SIZE=str(rank_env.world_size))

    def explain(cause: str) -> str:
        advice = interface_advice(variable, rank_env.host)
        return f"The rendezvous succeeded, but the first collective {cause}. {advice}"

    with shutdown.within(timeouts.join, lambda: explain(f"did not end within {timeouts.join:g} s ({JOIN})")):
        try:
            dist.init_process_group(
                backend, timeout=max(COLLECTIVE_TIMEOUT, timedelta(seconds=2 * timeouts.hang)),
                world_size=rank_env.world_size, rank=rank_env.rank,
                store=store.clone(),  # a connection of its own, or its waits would block the watchdog
            )  # fmt: skip
            Job(rank_env.rank, rank_env.world_size, device).sum(torch.ones(1, device=device)).item()
        except RuntimeError as error:
            if backend == "nccl":  # its first line is the same for most causes
                raise SvfaceError(f"{explain('failed')} {NCCL_ADVICE}\n{error}") from None
            raise SvfaceError(explain(f"failed ({first_line(error)})")) from None


def _is_lost_connection(error: BaseException) -> bool:
    """Return whether an error means that another rank is unreachable. gloo has no error type of its own."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))
