"""Turns this process into one rank of a job: its device, its threads, its process group and its watch."""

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

from ...pipelines.runtime.errors import Stopped, SvfaceError
from ...pipelines.runtime.hardware.gpus import gpu_fault, open_device
from ...pipelines.runtime.hardware.machine import prepare_process
from ...pipelines.runtime.hardware.out_of_memory import OutOfMemory, failed_allocation
from ...pipelines.runtime.job import Job
from .addresses import interface_advice, locate
from .logs import start_logging
from .rank_environment import RankEnvironment
from .rendezvous import meet
from .shutdown import Shutdown, Verdict
from .timeouts import JOIN, Timeouts
from .topology import Card, check_devices, idle_gpus, named, neighbours, own_card, thread_share
from .watchdog import STOPPED_EARLY, Watchdog

T = TypeVar("T")

log = logging.getLogger(__name__)

# The watch finds hangs. This is only for what it takes for work, and must outlast copying a data set.
COLLECTIVE_TIMEOUT = timedelta(hours=6)
SECONDS_TO_SHARE_ERROR = 20
NCCL_ADVICE = "With --gpus-per-task, add --gpu-bind=none. NCCL_DEBUG=INFO shows more than this:"


def run_as_rank(
    work: Callable[[Job], T],
    place: RankEnvironment,
    signalled: Callable[[], bool],
    tell: Callable[[Verdict], None],
) -> T:
    """A lone rank raises what `work` raises. Any other failure goes to `tell`, on one rank, and exits."""
    start_logging(place.rank)
    timeouts, ending = Timeouts.from_environment(), Shutdown(place, tell)
    if place.world_size == 1:
        device, card = _claim_device(place)
        ending.cards = [card]
        _share_machine(ending.cards, place)
        with closing(Watchdog(dist.HashStore(), place, ending, signalled, timeouts.hang)) as alone:
            result = _do(work, Job(0, 1, device, alone.should_stop, alone.pulse))
    else:
        watch = None
        try:
            place, store, device = meet_ranks(place, ending, timeouts.join, signalled)
            watch = Watchdog(store, place, ending, signalled, timeouts.hang)
            check_devices(ending.cards)
            _share_machine(ending.cards, place)
            _join_group(place, store, device, ending, timeouts)
            result = _do(work, Job(place.rank, place.world_size, device, watch.should_stop, watch.pulse))
            watch.finish()
        except SvfaceError as error:
            ending.fail(Stopped(STOPPED_EARLY) if signalled() and not watch else error)
        except BaseException as error:
            if watch and _is_broken_connection(error):
                watch.blame_lost_rank()
            cause, trace = _first_line(traceback.format_exception_only(error)[0]), traceback.format_exc()
            ending.end(Verdict(f"{ending.name(place.rank)} failed: {cause}\n{trace.rstrip()}"))
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


def fail_as_rank(error: SvfaceError, place: RankEnvironment, tell: Callable[[Verdict], None]) -> NoReturn:
    """Meet the others only to end with them, so that an error is told once, whichever ranks have it."""
    ending = Shutdown(place, tell)
    with suppress(SvfaceError):
        meet_ranks(place, ending, SECONDS_TO_SHARE_ERROR, lambda: False)
    ending.fail(error)


def _do(work: Callable[[Job], T], job: Job) -> T:
    """For work that has no advice of its own on memory."""
    try:
        return work(job)
    except Exception as error:
        if isinstance(error, SvfaceError) or not (cause := failed_allocation(error)):
            raise
        raise OutOfMemory(
            f"Out of memory ({cause}). Check what else holds memory on {job.device}. "
            "In training, raise train.accumulate or lower train.batch."
        ) from error


def _claim_device(place: RankEnvironment) -> tuple[torch.device, Card]:
    """A rank whose GPU is unusable still meets the others, so that the cause is told once and at once."""
    os.environ["LOCAL_RANK"] = str(place.local_rank)
    device = open_device(place.local_rank)
    prepare_process(device)
    if device.type != "cuda":
        fault = gpu_fault(place.local_rank)
        return device, own_card(None)._replace(fault=fault.message if fault else None)
    torch.backends.cudnn.benchmark = True
    return device, own_card(str(torch.cuda.get_device_properties(device).uuid))


def meet_ranks(
    place: RankEnvironment,
    ending: Shutdown,
    seconds: float,
    signalled: Callable[[], bool],
    claim: Callable[[RankEnvironment], tuple[torch.device, Card]] = _claim_device,
) -> tuple[RankEnvironment, dist.Store, torch.device]:
    late = f"Not all {place.world_size} ranks of {place.launcher} came within {seconds:g} s ({JOIN})."
    with ending.within(seconds, lambda: late):
        place = locate(place)
    device, card = claim(place)
    try:
        store, cards = meet(place, card, seconds, signalled)
    except dist.DistError as error:
        raise SvfaceError(f"Rank 0 was lost before all ranks had met ({_first_line(error)}).") from None
    ending.store = store
    if missing := [rank for rank, card in enumerate(cards) if not card]:
        raise SvfaceError(
            f"Of {place.world_size} ranks, {named(missing)} did not come to {place.host} within "
            f"{seconds:g} s. Look for their errors, and check MASTER_ADDR and the firewall. "
            f"If they are only slow to start, raise {JOIN}."
        )
    ending.cards = [card for card in cards if card]
    return place, store, device


def _share_machine(cards: Sequence[Card], place: RankEnvironment) -> None:
    rank, local = place.rank, len(neighbours(cards, place.rank))
    os.environ["LOCAL_WORLD_SIZE"] = str(local)
    if torch.cuda.is_available() and (idle := idle_gpus(place, local, torch.cuda.device_count())):
        log.warning(idle)
    if "OMP_NUM_THREADS" not in os.environ:
        granted = int(os.environ.get("SLURM_CPUS_PER_TASK") or torch.get_num_threads())
        torch.set_num_threads(min(thread_share(cards, rank), granted, torch.get_num_threads()))


def _join_group(
    place: RankEnvironment, store: dist.Store, device: torch.device, ending: Shutdown, timeouts: Timeouts
) -> None:
    """With a first collective, since NCCL connects only then, and waits for ever on a wrong interface."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    variable = f"{backend.upper()}_SOCKET_IFNAME"
    if len(neighbours(ending.cards, place.rank)) == place.world_size and sys.platform == "linux":
        for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
            os.environ.setdefault(name, "lo")
    # Libraries look for these, whoever the launcher was.
    os.environ.update(RANK=str(place.rank), WORLD_SIZE=str(place.world_size))

    def explain(cause: str) -> str:
        return f"The ranks met, but their first collective {cause}. {interface_advice(variable, place.host)}"

    with ending.within(timeouts.join, lambda: explain(f"did not end within {timeouts.join:g} s ({JOIN})")):
        try:
            dist.init_process_group(
                backend, timeout=max(COLLECTIVE_TIMEOUT, timedelta(seconds=2 * timeouts.hang)),
                world_size=place.world_size, rank=place.rank,
                store=store.clone(),  # a connection of its own, or its waits would hold up the watch
            )  # fmt: skip
            Job(place.rank, place.world_size, device).sum(torch.ones(1, device=device)).item()
        except RuntimeError as error:
            if backend == "nccl":  # its first line is the same for most causes
                raise SvfaceError(f"{explain('failed')} {NCCL_ADVICE}\n{error}") from None
            raise SvfaceError(explain(f"failed ({_first_line(error)})")) from None


def _is_broken_connection(error: BaseException) -> bool:
    """gloo has no error type of its own."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]
