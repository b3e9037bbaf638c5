"""Runs a function on several real processes joined by gloo."""

import gc
import multiprocessing
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# Imported once, by the server that forks the ranks. It passes over those that are not installed.
PRELOADED = [
    "torch",
    "torch._dynamo",
    "pytest",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # ZeRO imports it at its start, which takes seconds
    "svface.pipelines.recognize.run",
    "svface.pipelines.detect.training.run",
]


def on_ranks(world_size, function, *arguments):
    """Call an importable `function` on every rank. A failure on any rank fails the caller."""
    os.environ["DS_ACCELERATOR"] = "cpu"  # the server must not touch a GPU before it forks
    multiprocessing.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _join_and_call,
            (world_size, (Path(folder) / "store").as_uri(), function, arguments),
            nprocs=world_size,
            start_method="forkserver",
        )


def _join_and_call(rank, world_size, store, function, arguments):
    gc.freeze()  # or each collection walks, and so copies, all that the server imported
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size, rank)
    function(*arguments)
    dist.barrier()
    dist.destroy_process_group()
