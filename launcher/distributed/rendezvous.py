"""Brings the ranks to one key-value store, whose keys belong to this start of this job alone.

torchrun keeps its store over restarts, and a port may be another job's. So each rank leaves a random word,
and rank 0 answers that word with the prefix of all further keys.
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
from .timeouts import JOIN
from .topology import Card

POLL_SECONDS = 0.05
SECONDS_AFTER_SIGNAL = (
    15  # the others should hear of it, but it may have killed them before they could listen
)


def meet(
    place: RankEnvironment, card: Card, seconds: float, signalled: Callable[[], bool]
) -> tuple[Store, list[Card | None]]:
    """The store, and each rank's card: None for one that has not come in time."""
    began = time.monotonic()

    def in_time() -> bool:
        time.sleep(POLL_SECONDS)
        return time.monotonic() - began < (min(seconds, SECONDS_AFTER_SIGNAL) if signalled() else seconds)

    doors: queue.SimpleQueue[Store] = queue.SimpleQueue()
    found = threading.Event()
    for port in place.ports:  # in threads, since a stranger on a port may never answer
        threading.Thread(target=_knock, args=(place, port, seconds, doors, found), daemon=True).start()
    while doors.empty() and in_time():
        pass
    found.set()
    if doors.empty():
        raise SvfaceError(
            f"Rank {place.rank} on {card.host} did not find rank 0 at {place.host}, port {place.ports[0]}, "
            f"within {seconds:g} s. Check that rank 0 has started, MASTER_ADDR and the firewall. "
            f"If it is only slow to start, raise {JOIN}."
        )
    door = doors.get()
    if place.rank == 0:
        return _receive(door, place.world_size, card, in_time)
    word = secrets.token_hex()
    door.set(f"word/{place.rank}", word)
    door.wait([f"answer/{word}"], timedelta(seconds=seconds))
    store = PrefixStore(door.get(f"answer/{word}").decode(), door)
    store.set(f"card/{place.rank}", json.dumps(card))
    store.wait(["cards"], timedelta(seconds=2 * seconds))
    return store, [each and Card(*each) for each in json.loads(store.get("cards"))]


def _knock(
    place: RankEnvironment, port: int, seconds: float, doors: queue.SimpleQueue[Store], found: threading.Event
) -> None:
    door, serves = None, place.listener is not None
    while not found.is_set():
        with suppress(OSError, DistError):
            if door is None:
                if not serves:  # torch would log every attempt at length
                    socket.create_connection((place.host, port), seconds).close()
                store = TCPStore(
                    place.host, port, is_master=serves, timeout=timedelta(seconds=seconds),
                    wait_for_workers=False, master_listen_fd=place.listener,
                )  # fmt: skip
                door = PrefixStore(f"svface {place.job}", store)
            asked, door = door, None  # if it fails, its owner has left the port
            if place.rank == 0 or asked.check(["open"]):
                doors.put(asked)
                return
            door = asked
        time.sleep(POLL_SECONDS)


def _receive(
    door: Store, world_size: int, own: Card, in_time: Callable[[], bool]
) -> tuple[Store, list[Card | None]]:
    prefix = secrets.token_hex(8)
    store = PrefixStore(prefix, door)
    door.set("open", "")
    cards: list[Card | None] = [own, *[None] * (world_size - 1)]
    while not all(cards) and in_time():
        for rank in [rank for rank, card in enumerate(cards) if not card]:
            if store.check([f"card/{rank}"]):
                cards[rank] = Card(*json.loads(store.get(f"card/{rank}")))
            elif door.check([f"word/{rank}"]):
                door.set(f"answer/{door.get(f'word/{rank}').decode()}", prefix)
    store.set("cards", json.dumps(cards))
    return store, cards
