"""Brings the ranks to one key-value store, whose keys belong to this start of this job alone.

torchrun keeps its store over restarts, and a port may be another job's. So each rank leaves a random token,
and rank 0 answers that token with the prefix of all further keys.
"""

import json
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from torch.distributed import DistError, PrefixStore, Store, TCPStore

from ...pipelines.runtime.errors import SvfaceError
from .rank_environment import RankEnvironment
from .timeouts import JOIN, POLL_SECONDS
from .topology import RankInfo

# The other ranks should learn of a signal, but it may have killed them before they could handle it.
SECONDS_AFTER_SIGNAL = 15


def rendezvous(
    rank_env: RankEnvironment, info: RankInfo, seconds: float, signalled: Callable[[], bool]
) -> tuple[Store, list[RankInfo | None]]:
    """Meet the other ranks.

    Return the store and each rank's info, which is None for one that has not joined in time.
    """
    began = time.monotonic()

    def in_time() -> bool:
        time.sleep(POLL_SECONDS)
        return time.monotonic() - began < (min(seconds, SECONDS_AFTER_SIGNAL) if signalled() else seconds)

    stores: queue.SimpleQueue[Store] = queue.SimpleQueue()
    found = threading.Event()
    for port in rank_env.ports:  # in threads, since another program on a port may never answer
        threading.Thread(target=_connect, args=(rank_env, port, seconds, stores, found), daemon=True).start()
    while stores.empty() and in_time():
        pass
    found.set()
    if stores.empty():
        raise SvfaceError(
            f"Rank {rank_env.rank} on {info.host} did not find rank 0 at {rank_env.host}, "
            f"port {rank_env.ports[0]}, within {seconds:g} s. "
            "Check that rank 0 has started, MASTER_ADDR and the firewall. "
            f"If it is only slow to start, raise {JOIN}."
        )
    shared = stores.get()
    if rank_env.rank == 0:
        return _admit_ranks(shared, rank_env.world_size, info, in_time)
    token = secrets.token_hex()
    shared.set(f"token/{rank_env.rank}", token)
    shared.wait([f"answer/{token}"], timedelta(seconds=seconds))
    store = PrefixStore(shared.get(f"answer/{token}").decode(), shared)
    store.set(f"info/{rank_env.rank}", json.dumps(info))
    store.wait(["topology"], timedelta(seconds=2 * seconds))
    return store, [each and RankInfo(*each) for each in json.loads(store.get("topology"))]


def _connect(
    rank_env: RankEnvironment,
    port: int,
    seconds: float,
    stores: queue.SimpleQueue[Store],
    found: threading.Event,
) -> None:
    shared, serves = None, rank_env.listener is not None
    while not found.is_set():
        with suppress(OSError, DistError):
            if shared is None:
                if not serves:  # torch would log every attempt at length
                    socket.create_connection((rank_env.host, port), seconds).close()
                store = TCPStore(
                    rank_env.host, port, is_master=serves, timeout=timedelta(seconds=seconds),
                    wait_for_workers=False, master_listen_fd=rank_env.listener,
                )  # fmt: skip
                shared = PrefixStore(f"svface {rank_env.job}", store)
            asked, shared = shared, None  # if it fails, its owner has left the port
            if rank_env.rank == 0 or asked.check(["open"]):
                stores.put(asked)
                return
            shared = asked
        time.sleep(POLL_SECONDS)


def _admit_ranks(
    shared: Store, world_size: int, own: RankInfo, in_time: Callable[[], bool]
) -> tuple[Store, list[RankInfo | None]]:
    prefix = secrets.token_hex(8)
    store = PrefixStore(prefix, shared)
    shared.set("open", "")
    topology: list[RankInfo | None] = [own, *[None] * (world_size - 1)]
    while not all(topology) and in_time():
        for rank in [rank for rank, info in enumerate(topology) if not info]:
            if store.check([f"info/{rank}"]):
                topology[rank] = RankInfo(*json.loads(store.get(f"info/{rank}")))
            elif shared.check([f"token/{rank}"]):
                shared.set(f"answer/{shared.get(f'token/{rank}').decode()}", prefix)
    store.set("topology", json.dumps(topology))
    return store, topology
