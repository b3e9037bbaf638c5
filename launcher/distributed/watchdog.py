"""A thread in each rank that publishes its heartbeat, and ends the job when one is lost or hangs."""

import json
import resource
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed import DistError, Store

from ...pipelines.runtime.errors import Stopped
from ...pipelines.runtime.heartbeat import Heartbeat
from .rank_environment import RankEnvironment
from .shutdown import EXIT_REASON, ExitReason, Shutdown, leave
from .signals import SECONDS_TO_SAVE, STOPPED_EARLY
from .timeouts import HANG, POLL_SECONDS
from .topology import named

# Time is counted in rounds and not by the clock, so that a job which was suspended has not hung.
ROUND = 0.5
BUSY_SHARE = 0.03  # of one core; the threads of an idle rank take about 1%
MONITORS = 2  # the second is for when rank 0 is lost
STACKS_SHOWN = 3
WHY_SILENT = "It was killed, often for lack of memory, or it is frozen, or its node is down."


class Stack(NamedTuple):
    collectives: int
    """How many the rank has entered. The one that the others wait for has the fewest."""
    text: str


class Watchdog:
    def __init__(
        self,
        store: Store,
        rank_env: RankEnvironment,
        shutdown: Shutdown,
        signalled: Callable[[], bool],
        seconds: float,
    ) -> None:
        self.heartbeat = Heartbeat()
        self._store, self._rank_env, self._shutdown = store, rank_env, shutdown
        self._signalled, self._seconds, self._limit = signalled, seconds, seconds / ROUND
        self._activity = _Activity(self.heartbeat, BUSY_SHARE * seconds)
        self._rounds, self._work_can_stop, self._orphaned = 0, False, False
        self._closed = threading.Event()
        self._threads = [threading.Thread(target=run, daemon=True) for run in (self._run, self._guard_store)]
        for rank in range(rank_env.world_size) if rank_env.rank < MONITORS else ():
            store.compare_set(f"heartbeat/{rank}", "", "0 0")
        for thread in self._threads:
            thread.start()

    def should_stop(self) -> bool:
        self._work_can_stop = True
        return self._signalled() or self._orphaned

    def finish(self) -> None:
        """Wait until the work of all ranks has ended well."""
        self._work_can_stop = True
        with self.heartbeat.timed():
            self._store.add("finished", 1)
            while self._store.add("finished", 0) < self._rank_env.world_size:
                time.sleep(POLL_SECONDS)
        self.close()
        leave(self._store, self._rank_env)

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()

    def blame_lost_rank(self) -> None:
        """End the job in the name of any rank whose heartbeat has stopped, after a lost connection."""
        try:
            before = self._heartbeats()
            time.sleep(5 * ROUND)
            now = self._heartbeats()
        except DistError:
            self._lose_store()
        else:
            if silent := [rank for rank, heartbeat in enumerate(now) if heartbeat == before[rank]]:
                self._shutdown.end(self._lost_ranks_reason(silent, ""))

    def _run(self) -> None:
        own, rounds, lives = _StallCounter(), _StallCounter(), _StallCounter()
        try:
            while not self._closed.wait(ROUND):
                self._rounds += 1
                signs = self._activity.signs()
                self._store.set(f"heartbeat/{self._rank_env.rank}", f"{self._rounds} {signs}")
                if own.count([signs]) == [int(self._limit / 2)]:
                    self._store.set(f"stack/{self._rank_env.rank}", json.dumps(_own_stack()))
                if self._store.check([EXIT_REASON]):
                    self._shutdown.end(ExitReason(*json.loads(self._store.get(EXIT_REASON))))
                if self._signalled() and not self._work_can_stop:
                    self._shutdown.end(ExitReason(STOPPED_EARLY, Stopped.exit_code))
                if self._rank_env.rank < MONITORS:
                    their_rounds, their_signs = zip(*self._heartbeats(), strict=True)
                    self._check_ranks(rounds.count(their_rounds), lives.count(their_signs))
        except DistError:
            self._lose_store()

    def _check_ranks(self, silence: list[int], stillness: list[int]) -> None:
        """End the job if a rank is silent or no rank makes progress.

        A rank may wait for any time, as long as another works.
        """
        all_still = min(stillness) >= self._limit
        if all_still or max(silence) >= self._limit:
            if silent := [rank for rank, rounds in enumerate(silence) if rounds >= self._limit / 2]:
                self._shutdown.end(self._lost_ranks_reason(silent, f" for {self._seconds:g} s ({HANG})"))
            keys = {rank: f"stack/{rank}" for rank in range(self._rank_env.world_size)}
            stacks = {
                r: Stack(*json.loads(self._store.get(k))) for r, k in keys.items() if self._store.check([k])
            }
            self._shutdown.end(ExitReason(self._describe_hang(stacks)))

    def _guard_store(self) -> None:
        """End the job if the store stops answering.

        A frozen store raises nothing: it keeps the other thread waiting.
        """
        stillness = _StallCounter()
        while not self._closed.wait(ROUND):
            if stillness.count([self._rounds])[0] >= self._limit + 4:
                self._lose_store()

    def _lose_store(self) -> None:
        if not self._rank_env.launcher_holds_store:
            self._shutdown.end_without_store(self._lost_ranks_reason([0], ""))
        if threading.current_thread() is not threading.main_thread():
            # The ranks may all be well, and can still save.
            self._orphaned = True
            time.sleep(min(self._seconds, SECONDS_TO_SAVE))
        self._shutdown.end_without_store(
            ExitReason(f"No answer from torchrun on {self._rank_env.host}. {WHY_SILENT}")
        )

    def _heartbeats(self) -> list[list[bytes]]:
        keys = [f"heartbeat/{rank}" for rank in range(self._rank_env.world_size)]
        return [heartbeat.split() for heartbeat in self._store.multi_get(keys)]

    def _lost_ranks_reason(self, ranks: list[int], how_long: str) -> ExitReason:
        return ExitReason(
            f"No answer from {named(ranks, self._shutdown.topology)}{how_long}. {WHY_SILENT}", silent=ranks
        )

    def _describe_hang(self, stacks: dict[int, Stack]) -> str:
        """Describe a hang by the ranks' stacks.

        The likeliest culprits come first: those that lag, then the odd ones out.
        """
        groups = defaultdict(list)
        for rank, stack in stacks.items():
            groups[stack].append(rank)
        ordered = sorted(groups, key=lambda stack: (stack.collectives, len(groups[stack])))
        behind = [rank for rank, stack in stacks.items() if stack.collectives == ordered[0].collectives]
        topology = self._shutdown.topology
        lines = [
            f"The job hangs in {named(behind, topology)}: no progress for {self._seconds:g} s. "
            f"If it is only slow, raise {HANG}.",
            *(
                f"Stack of {named(groups[stack], topology)}:\n{stack.text}"
                for stack in ordered[:STACKS_SHOWN]
            ),
        ]
        return "\n".join(lines)


class _Activity:
    """Counts this rank's signs of life."""

    def __init__(self, heartbeat: Heartbeat, busy_seconds: float) -> None:
        self._heartbeat, self._busy_seconds = heartbeat, busy_seconds
        self._signs, self._beats, self._blocks, self._computed = 0, 0, 0, 0.0

    def signs(self) -> int:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        blocks, computed = usage.ru_inblock + usage.ru_oublock, time.process_time() - time.thread_time()
        busy = blocks != self._blocks or computed - self._computed > self._busy_seconds
        if self._heartbeat.beats != self._beats or (busy and not self._heartbeat.is_timed):
            self._signs += 1
            self._beats, self._blocks, self._computed = self._heartbeat.beats, blocks, computed
        return self._signs


class _StallCounter:
    """Counts for how many rounds each of some values has stayed the same."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[object, int]] = {}

    def count(self, values: Sequence[object]) -> list[int]:
        for index, value in enumerate(values):
            last, rounds = self._last.get(index, (None, 0))
            self._last[index] = value, rounds + 1 if value == last else 0
        return [rounds for _, rounds in self._last.values()]


def _own_stack() -> Stack:
    groups = list(dist.distributed_c10d._world.pg_map)  # DeepSpeed has groups of its own
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    start = next((at + 1 for at, frame in enumerate(frames) if frame.name == "run_as_rank"), 0)
    text = "".join(traceback.format_list(frames[start:])).rstrip()
    entered = sum(group._get_sequence_number_for_group() for group in groups)  # type: ignore[attr-defined]
    return Stack(entered, text)
