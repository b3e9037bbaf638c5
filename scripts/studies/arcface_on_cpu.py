"""arcface_torch's own train_v2.py, made to run on a CPU.

As a program, it trains the narrow MobileFaceNet by the recipe `glint360k_mbf`, and keeps each epoch's model:

    python scripts/studies/arcface_on_cpu.py OUT ~/insightface/recognition/arcface_torch LR SEED SET...
"""

import argparse
import importlib
import json
import os
import shutil
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import numpy as np
import torch
import torch.distributed as dist
from narrow_networks import MBF_WIDTHS, narrowed
from torch import Tensor, nn

from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.photos.images import decode_image
from svface.pipelines.runtime.hardware.machine import keep_freed_memory

DIM = 128


class EasyDict(dict[str, Any]):
    """As much of the easydict package as arcface_torch's configs use."""

    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


def import_on_the_cpu(folder: Path) -> Any:
    """Import train_v2.py, with the GPU, MXNet and the float16 exchange of gradients taken out."""
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    sys.modules |= {name: MagicMock(EasyDict=EasyDict) for name in ("easydict", "dataset", "eval")}
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.init_process_group = torch.cuda.set_device = MagicMock()
    Tensor.cuda = nn.Module.cuda = lambda self: self
    parallel, scheduler = nn.parallel.DistributedDataParallel, torch.optim.lr_scheduler.LRScheduler
    parallel.register_comm_hook = MagicMock()
    nn.parallel.DistributedDataParallel = lambda device_ids, **options: parallel(**options)
    start_scheduler = scheduler.__init__  # torch has since dropped `verbose`
    scheduler.__init__ = lambda *arguments, verbose, **options: start_scheduler(*arguments, **options)
    return importlib.import_module("train_v2")


class Epochs:
    """Stands in for its MXNet loader: shuffled and flipped crops, which are decoded only once."""

    def __init__(self, sets: list[Path], batch: int, out: Path) -> None:
        dataset = open_dataset(sets)
        records = list(dataset)
        self.crops = np.stack([decode_image(record.read()).transpose(2, 0, 1) for record in records])
        self.labels, self.classes = torch.tensor([record.label for record in records]), dataset.num_classes
        self.batch, self.out, self.finished = batch, out, 0

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        self.keep_model()
        for rows in torch.randperm(len(self.labels)).split(self.batch)[: len(self.labels) // self.batch]:
            crops, flipped = torch.from_numpy(self.crops)[rows], torch.rand(len(rows)) < 0.5
            crops[flipped] = crops[flipped].flip(3)
            yield crops.float().div_(127.5).sub_(1), self.labels[rows]

    def keep_model(self) -> None:
        """Copy the model that the last epoch saved."""
        if (model := self.out / "model.pt").exists():
            self.finished += 1
            shutil.copy(model, self.out / f"epoch-{self.finished}.pt")


def train(out: Path, folder: Path, lr: float, seed: int, sets: list[Path]) -> None:
    warnings.simplefilter("ignore")
    keep_freed_memory(True)  # as svface does
    shutil.rmtree(out, ignore_errors=True)
    peer = import_on_the_cpu(folder)
    recipe = peer.get_config("configs/glint360k_mbf")
    epochs = Epochs(sets, recipe.batch_size, out)
    recipe.update(
        lr=lr, seed=seed, embedding_size=DIM, num_classes=epochs.classes, num_image=len(epochs.labels),
        fp16=False, val_targets=[], output=str(out),
    )  # fmt: skip

    def network(name: str, dropout: float, fp16: bool, num_features: int) -> nn.Module:
        with narrowed(MBF_WIDTHS):
            return sys.modules["backbones.mobilefacenet"].get_mbf(fp16, num_features, blocks=(1, 1, 1, 1))

    peer.get_config, peer.get_dataloader, peer.get_model = lambda _: recipe, lambda *_: epochs, network
    peer.main(argparse.Namespace(config=None))
    epochs.keep_model()
    (out / "seconds.json").write_text(json.dumps({"cpu": time.process_time()}))


if __name__ == "__main__":
    out, folder, lr, seed, *sets = sys.argv[1:]
    train(Path(out), Path(folder), float(lr), int(seed), list(map(Path, sets)))
