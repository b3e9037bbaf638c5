"""Turns this process into one rank of a job: its device, its process group and its signals."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from ..pipelines.runtime.errors import InputError
from ..pipelines.runtime.job import Job, default_device
from .output import start_logging

T = TypeVar("T")

# Long enough for rank 0 to write a large checkpoint or export a model while the others wait.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


def run_as_rank(work: Callable[[Job], T], should_stop: Callable[[], bool], rendezvous: str = "env://") -> T:
    """The place in the job comes from torchrun's variables, and is rank 0 of 1 without them."""
    rank, world_size, local_rank = (
        int(os.environ.get(name, default))
        for name, default in [("RANK", 0), ("WORLD_SIZE", 1), ("LOCAL_RANK", 0)]
    )
    start_logging(rank)
    device = default_device(local_rank)
    if device.type == "cuda":
        if local_rank >= (gpus := torch.cuda.device_count()):
            raise InputError(
                f"--nproc: each rank needs a GPU of its own, and this machine shows {gpus}. "
                "Start fewer ranks, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
            )
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if world_size > 1:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, rendezvous, COLLECTIVE_TIMEOUT, world_size, rank)
    result = work(Job(rank, world_size, device, should_stop))
    if dist.is_initialized():
        dist.destroy_process_group()
    return result
