"""Training inside the caller's process, which may have its own process group and signal handlers."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist

from ..runtime.errors import InputError
from ..runtime.gpus import require_gpus
from ..runtime.job import Job
from ..runtime.signals import signals_postponed
from ..runtime.triton_signals import keep_signals_from_triton
from .engine.deepspeed_engine import own_process_group

log = logging.getLogger(__name__)

_training = threading.RLock()


@contextmanager
def borrowed_process(job: Job | None) -> Iterator[Job]:
    """Yield the job to train as. A signal that would end the process first lets the run save."""
    with _one_thread_at_a_time():
        given, can_stop = _in_default_group(job or Job(device=_current_device())), threading.Event()
        given = given if job else require_gpus(given)
        keep_signals_from_triton()
        with signals_postponed(can_stop.is_set) as received, own_process_group(given):

            def should_stop() -> bool:
                can_stop.set()
                return given.should_stop() or bool(received)

            yield replace(given, should_stop=should_stop)


@contextmanager
def _one_thread_at_a_time() -> Iterator[None]:
    """Let threads train in turn, since they share torch's random numbers and its process group."""
    if not _training.acquire(blocking=False):
        log.info("Another thread of this process is training. This run starts when that one has ended.")
        _training.acquire()
    try:
        yield
    finally:
        _training.release()


def _current_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _in_default_group(job: Job) -> Job:
    """Return the job with the rank and the world size of the caller's process group.

    The head and the engine follow torch's default process group, so the job must too.
    """
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if (job.rank, job.world_size) not in ((0, 1), (rank, world_size)):
        found = f"rank {rank} of {world_size} in" if dist.is_initialized() else "not in"
        raise InputError(
            f"job: is rank {job.rank} of {job.world_size}, and this process is {found} torch's default "
            "process group. Call init_process_group first, and leave the job's rank and world size out."
        )
    return replace(job, rank=rank, world_size=world_size)
