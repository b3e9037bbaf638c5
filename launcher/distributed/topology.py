"""What the ranks tell each other when they meet, and how they then share a machine."""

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


class Card(NamedTuple):
    host: str
    cores: int
    """A bit for each core that the rank may run on."""
    gpu: str | None = None
    """Its UUID: a GPU's number means nothing where each task sees only its own."""
    pid: int = 0
    started: float = 0
    """With `pid`, it names one process for good."""
    fault: str | None = None
    """Why the rank cannot use a GPU that it has."""


def own_card(gpu: str | None) -> Card:
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    mask = sum(1 << core for core in cores)
    return Card(socket.gethostname(), mask, gpu, os.getpid(), psutil.Process().create_time())


def neighbours(cards: Sequence[Card], rank: int) -> list[Card]:
    """The ranks on this one's machine, itself among them."""
    return [card for card in cards if card.host == cards[rank].host]


def thread_share(cards: Sequence[Card], rank: int) -> int:
    """A rank that is bound to cores of its own has them all. Others split theirs."""
    cores = cards[rank].cores
    return max(1, cores.bit_count() // sum(bool(card.cores & cores) for card in neighbours(cards, rank)))


def check_devices(cards: Sequence[Card]) -> None:
    owners: dict[str, int] = {}
    for rank, card in enumerate(cards):
        if card.gpu and (first := owners.setdefault(card.gpu, rank)) != rank:
            raise InputError(
                f"Ranks {first} and {rank} would share a GPU on {card.host}, and each needs its own. Start "
                "no more ranks (--nproc, or tasks) on a node than it has GPUs, give each its LOCAL_RANK, "
                "or set CUDA_VISIBLE_DEVICES= to use the CPU."
            )
    without = [rank for rank, card in enumerate(cards) if not card.gpu]
    if owners and without:
        remedy = cards[without[0]].fault or "Check the driver and CUDA_VISIBLE_DEVICES there."
        raise InputError(
            f"No GPU is visible to {named(without, cards)}, while the other ranks have one. {remedy}"
        )


def idle_gpus(place: RankEnvironment, local_ranks: int, gpus: int) -> str | None:
    """A warning, unless --nproc has chosen the number."""
    if local_ranks >= gpus or place.launcher == "svface":
        return None
    if place.world_size == 1 and place.launcher in ("none", "srun"):
        remedy = "Add --nproc auto"
    else:
        remedy = f"Have the launcher start {gpus} ranks on each node"
    return (
        f"{gpus - local_ranks} of this node's {gpus} GPUs will be idle, because each rank uses one. "
        f"{remedy} to use them all, or name those that you mean in CUDA_VISIBLE_DEVICES."
    )


def named(ranks: Iterable[int], cards: Sequence[Card] = ()) -> str:
    """Such as `ranks 2, 8-15 on gpu1, gpu2`."""
    ranks = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    numbers = _first_few([f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs])
    hosts = f" on {_first_few(list(dict.fromkeys(cards[rank].host for rank in ranks)))}" if cards else ""
    return f"{'ranks' if ranks[1:] else 'rank'} {numbers}{hosts}"


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:RUNS_NAMED]) + (" and more" if names[RUNS_NAMED:] else "")
