"""The job's topology: each rank's host, cores and GPU, and how the ranks share a machine."""

import os
import socket
import sys
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import psutil

from ...pipelines.runtime.errors import InputError
from .rank_environment import RankEnvironment

RUNS_NAMED = 8


class RankInfo(NamedTuple):
    host: str
    cores: int
    """A bit for each core that the rank may run on."""
    gpu: str | None = None
    """The GPU's UUID: a GPU's number means nothing where each task sees only its own."""
    pid: int = 0
    started: float = 0
    """When the process started. With `pid`, it names one process for good."""
    fault: str | None = None
    """Why the rank cannot use a GPU that it has."""


def own_info(gpu: str | None) -> RankInfo:
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    mask = sum(1 << core for core in cores)
    return RankInfo(socket.gethostname(), mask, gpu, os.getpid(), psutil.Process().create_time())


def neighbours(topology: Sequence[RankInfo], rank: int) -> list[RankInfo]:
    """Return the ranks on this one's machine, itself among them."""
    return [info for info in topology if info.host == topology[rank].host]


def thread_share(topology: Sequence[RankInfo], rank: int) -> int:
    """Return a rank's share of its machine's cores.

    A rank that is bound to cores of its own has them all. Others split theirs.
    """
    cores = topology[rank].cores
    return max(1, cores.bit_count() // sum(bool(info.cores & cores) for info in neighbours(topology, rank)))


def check_devices(topology: Sequence[RankInfo]) -> None:
    owners: dict[str, int] = {}
    for rank, info in enumerate(topology):
        if info.gpu and (first := owners.setdefault(info.gpu, rank)) != rank:
            raise InputError(
                f"Ranks {first} and {rank} would share a GPU on {info.host}, and each needs its own. Start "
                "no more ranks (--nproc, or tasks) on a node than it has GPUs, give each its LOCAL_RANK, "
                "or set CUDA_VISIBLE_DEVICES= to use the CPU."
            )
    without = [rank for rank, info in enumerate(topology) if not info.gpu]
    if owners and without:
        remedy = topology[without[0]].fault or "Check the driver and CUDA_VISIBLE_DEVICES there."
        raise InputError(
            f"No GPU is visible to {named(without, topology)}, while the other ranks have one. {remedy}"
        )


def idle_gpus(rank_env: RankEnvironment, local_ranks: int, gpus: int) -> str | None:
    """Return a warning if some GPUs have no rank, unless --nproc has chosen the number of ranks."""
    if local_ranks >= gpus or rank_env.launcher == "svface":
        return None
    if rank_env.world_size == 1 and rank_env.launcher in ("none", "srun"):
        remedy = "Add --nproc auto"
    else:
        remedy = f"Have the launcher start {gpus} ranks on each node"
    return (
        f"{gpus - local_ranks} of this node's {gpus} GPUs will be idle, because each rank uses one. "
        f"{remedy} to use them all, or name those that you mean in CUDA_VISIBLE_DEVICES."
    )


def named(ranks: Iterable[int], topology: Sequence[RankInfo] = ()) -> str:
    """Name ranks for a message, as in `ranks 2, 8-15 on gpu1, gpu2`."""
    ranks = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    numbers = _first_few([f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs])
    hosts = (
        f" on {_first_few(list(dict.fromkeys(topology[rank].host for rank in ranks)))}" if topology else ""
    )
    return f"{'ranks' if ranks[1:] else 'rank'} {numbers}{hosts}"


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:RUNS_NAMED]) + (" and more" if names[RUNS_NAMED:] else "")
