"""A whole training step as arcface_torch's train_v2.py takes it, for svface's to be timed beside.

It runs in a process of its own, since it patches torch. That process gets svface's allocator and threads.
"""

import importlib
import multiprocessing
import os
import socket
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from ...models.registry import build_backbone
from ...recognize.config import FaceConfig
from ...runtime.errors import InputError
from ...runtime.hardware.machine import keep_freed_memory
from ...runtime.hardware.precision import compute_dtype
from ...runtime.job import Job
from .. import meters
from . import baselines


@dataclass(frozen=True)
class _Case:
    config: FaceConfig
    classes: int
    peer: Path | None
    rank: int
    world_size: int
    device: torch.device
    threads: int
    store: str


def check_peer(config: FaceConfig, peer: Path | None, job: Job) -> None:
    if len(set(job.gather(socket.gethostname()))) > 1:
        raise InputError("--peer and --baseline: run on one node only. Drop them, or use fewer ranks.")
    if peer is None and job.world_size > 1:
        raise InputError("--baseline: runs on one rank only. Drop --nproc, or give --peer.")
    if job.device.type == "cpu" and compute_dtype(config.train.precision, job.device) != torch.float32:
        raise InputError(
            "train.precision: on a CPU arcface_torch's loop has float32 alone, so the ratio would mislead. "
            "Add train.precision=float32."
        )
    if peer and config.model.side != 112:
        raise InputError("model.side: arcface_torch's networks take only 112. Set it to that.")


@contextmanager
def peer_steps(
    config: FaceConfig, classes: int, peer: Path | None, job: Job
) -> Iterator[Callable[[int], float]]:
    """On all ranks. It yields a function that takes a number of steps, and returns the seconds of one.

    With no `peer`, svface's plain network and Partial FC as published stand in for arcface_torch's code.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        store = job.on_main((Path(folder) / "store").as_uri)
        case = _Case(
            config, classes, peer, job.rank, job.world_size, job.device, torch.get_num_threads(), store
        )
        job.on_all(process.submit(_start, case).result)
        yield lambda steps: process.submit(_seconds, steps).result()


class _PeerLoop:
    """Its images are on the device already, so it is spared all decoding."""

    def __init__(self, case: _Case) -> None:
        self.case, train, device = case, case.config.train, case.device
        self.half = device.type == "cuda" and compute_dtype(train.precision, device) != torch.float32
        network, self.head = self._their_parts(case.peer) if case.peer else self._plain_parts()
        self.network = nn.parallel.DistributedDataParallel(
            network.to(device), broadcast_buffers=False, bucket_cap_mb=16, static_graph=train.accumulate == 1
        )
        self.network.register_comm_hook(None, fp16_compress_hook)
        parameters = [*network.parameters(), *self.head.to(device).parameters()]
        options: dict[str, Any] = {"momentum": 0.9} if train.optimizer == "sgd" else {}
        kind = torch.optim.SGD if train.optimizer == "sgd" else torch.optim.AdamW
        self.optimizer = kind(parameters, train.lr, weight_decay=train.weight_decay, **options)
        # Low enough not to overflow: a skipped step would be timed without its update.
        self.scaler = torch.amp.GradScaler(device.type, init_scale=128, enabled=self.half)
        side, size = case.config.model.side, train.batch // train.accumulate // case.world_size
        self.images = torch.randn(size, 3, side, side, device=device)

    def step(self) -> None:
        for _ in range(self.case.config.train.accumulate):
            labels = torch.randint(self.case.classes, (len(self.images),), device=self.case.device)
            loss = self.head(self._embed(), labels)
            self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.network.parameters(), 5)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        loss.item()

    def _embed(self) -> Tensor:
        own_autocast = self.half and not self.case.peer  # its networks enter theirs themselves
        with torch.autocast(self.case.device.type, torch.float16, enabled=own_autocast):
            return self.network(self.images).float()

    def _their_parts(self, folder: Path) -> tuple[nn.Module, nn.Module]:
        case, model = self.case, self.case.config.model
        sys.path.insert(0, str(folder))
        try:
            build = importlib.import_module("backbones").get_model
            network = build(model.name, dropout=model.dropout, fp16=self.half, num_features=model.dim)
        except ImportError as error:
            raise InputError(
                f"{folder}: its {model.name} cannot be loaded ({error}). Install that."
            ) from None
        except ValueError:
            raise InputError(
                f"model.name: {folder} has no {model.name}. Give one such as r50 or mbf."
            ) from None
        rate = case.config.head.sample_rate
        return network, baselines.peer_head(folder, case.classes, model.dim, rate, case.device)

    def _plain_parts(self) -> tuple[nn.Module, nn.Module]:
        config = self.case.config
        head = baselines.Published(
            self.case.classes, config.model.dim, config.head.sample_rate, torch.float32
        )
        return build_backbone(config.model), head


_loops: list[_PeerLoop] = []  # the one of the peer's process


def _start(case: _Case) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    warnings.simplefilter("ignore", FutureWarning)  # arcface_torch uses old names
    warnings.filterwarnings("ignore", ".*CUDA is not available")
    torch.set_num_threads(case.threads)
    if case.device.type == "cuda":
        torch.cuda.set_device(case.device)
        torch.backends.cudnn.benchmark = True
    backend = "nccl" if case.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, case.store, world_size=case.world_size, rank=case.rank)
    _loops.append(_PeerLoop(case))
    if case.device.type == "cpu":  # as the engine does for svface
        keep_freed_memory(True)


def _seconds(steps: int) -> float:
    (loop,) = _loops
    return meters.seconds(loop.step, loop.case.device, steps)
