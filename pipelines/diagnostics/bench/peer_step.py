"""A whole training step as arcface_torch's train_v2.py takes it, for svface's to be timed beside.

It runs in a process of its own, since it patches torch. That process gets svface's allocator and threads.
"""

import multiprocessing
import socket
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from ...models.factories import build_backbone
from ...models.settings import ModelSettings
from ...recognize.config import FaceConfig
from ...runtime.errors import InputError
from ...runtime.hardware.machine import keep_freed_memory
from ...runtime.hardware.precision import compute_dtype
from ...runtime.job import Job
from .. import meters
from . import baselines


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
    """Start the peer on all ranks, and yield a function that times so many steps and returns their mean.

    With no `peer`, svface's plain network and Partial FC as published stand in for arcface_torch's code.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        store = job.on_main((Path(folder) / "store").as_uri)
        place = baselines.BenchRank(store, job.rank, job.world_size, job.device, torch.get_num_threads())
        job.on_all(process.submit(_start, config, classes, peer, place).result)
        yield lambda steps: process.submit(_seconds, steps).result()


class _PeerLoop:
    """arcface_torch's training loop. Its images are on the device already, so it is spared all decoding."""

    def __init__(
        self, config: FaceConfig, classes: int, peer: Path | None, place: baselines.BenchRank
    ) -> None:
        train, model, device, rate = config.train, config.model, place.device, config.head.sample_rate
        self.classes, self.accumulate, self.device = classes, train.accumulate, device
        half = device.type == "cuda" and compute_dtype(train.precision, device) != torch.float32
        self.autocasts = half and not peer  # its networks enter autocast themselves
        network = _their_network(peer, model, half) if peer else build_backbone(model)
        self.head = baselines.other_head(peer, classes, model.dim, rate, torch.float32, device)
        self.network = nn.parallel.DistributedDataParallel(
            network.to(device), broadcast_buffers=False, bucket_cap_mb=16, static_graph=train.accumulate == 1
        )
        self.network.register_comm_hook(None, fp16_compress_hook)
        parameters = [*network.parameters(), *self.head.parameters()]
        options: dict[str, Any] = {"momentum": 0.9} if train.optimizer == "sgd" else {}
        kind = torch.optim.SGD if train.optimizer == "sgd" else torch.optim.AdamW
        self.optimizer = kind(parameters, train.lr, weight_decay=train.weight_decay, **options)
        # Low enough not to overflow: a skipped step would be timed without its update.
        self.scaler = torch.amp.GradScaler(device.type, init_scale=128, enabled=half)
        size = train.batch // train.accumulate // place.world_size
        self.images = torch.randn(size, 3, model.side, model.side, device=device)

    def step(self) -> None:
        for _ in range(self.accumulate):
            labels = torch.randint(self.classes, (len(self.images),), device=self.device)
            with torch.autocast(self.device.type, torch.float16, enabled=self.autocasts):
                embeddings = self.network(self.images).float()
            loss = self.head(embeddings, labels)
            self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.network.parameters(), 5)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        loss.item()


def _their_network(folder: Path, model: ModelSettings, half: bool) -> nn.Module:
    try:
        build = baselines.peer_module(folder, "backbones").get_model
        return build(model.name, dropout=model.dropout, fp16=half, num_features=model.dim)
    except ImportError as error:
        raise InputError(f"{folder}: its {model.name} cannot be loaded ({error}). Install that.") from None
    except ValueError:
        raise InputError(f"model.name: {folder} has no {model.name}. Give one such as r50 or mbf.") from None


_loops: list[_PeerLoop] = []  # the one of the peer's process


def _start(config: FaceConfig, classes: int, peer: Path | None, place: baselines.BenchRank) -> None:
    place.join()
    torch.backends.cudnn.benchmark = True
    _loops.append(_PeerLoop(config, classes, peer, place))
    if place.device.type == "cpu":  # as the engine does for svface
        keep_freed_memory(True)


def _seconds(steps: int) -> float:
    (loop,) = _loops
    return meters.seconds(loop.step, loop.device, steps)
