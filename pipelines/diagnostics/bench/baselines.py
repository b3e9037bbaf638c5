"""What the head is measured against: Partial FC as published, and a user's own copy of arcface_torch."""

import importlib
import os
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ...runtime.errors import InputError

MARGIN, SCALE = 0.35, 30.0


class Published(nn.Module):
    """Partial FC as An et al. 2022 published it, on one rank: the plain formula on sampled rows.

    Autograd fills a dense gradient, which a torch optimiser then applies to every row.
    """

    def __init__(self, classes: int, dim: int, sample_rate: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(classes, dim).normal_(0, 0.01))
        self.count, self.dtype = int(sample_rate * classes), dtype

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        centers: Tensor = self.weight
        if self.count < len(centers):
            priority = torch.rand(len(centers), device=labels.device).index_fill_(0, labels, 2)
            count = max(self.count, len(labels.unique()))
            self.sampled = priority.topk(count, sorted=False).indices.sort().values
            centers, labels = centers[self.sampled], torch.searchsorted(self.sampled, labels)
        with torch.autocast(labels.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            cosines = F.linear(F.normalize(embeddings), F.normalize(centers)).float()
        # In place, so that the baseline is no slower than arcface_torch's.
        margins = torch.full((len(labels), 1), -MARGIN, device=labels.device)
        return F.cross_entropy(cosines.scatter_add_(1, labels[:, None], margins).mul_(SCALE), labels)


def find_peer(checkout: Path) -> Path:
    for folder in checkout, checkout / "recognition" / "arcface_torch":
        if (folder / "partial_fc_v2.py").is_file() and (folder / "losses.py").is_file():
            return folder
    raise InputError(f"{checkout}: has no partial_fc_v2.py and losses.py. Give a checkout of arcface_torch.")


def other_head(
    peer: Path | None, classes: int, dim: int, sample_rate: float, dtype: torch.dtype, device: torch.device
) -> nn.Module:
    """Build a checkout's PartialFC_V2 with CosFace, or `Published` if there is no checkout.

    The former patches torch, so use a process of its own.
    """
    if not peer:
        with torch.device(device):
            return Published(classes, dim, sample_rate, dtype)
    if device.type == "cpu":
        torch.Tensor.cuda = lambda self, *_: self  # type: ignore[method-assign]
    margin = peer_module(peer, "losses").CombinedMarginLoss(SCALE, 1.0, 0.0, MARGIN)
    return peer_module(peer, "partial_fc_v2").PartialFC_V2(margin, dim, classes, sample_rate).to(device)


def peer_module(folder: Path, name: str) -> ModuleType:
    sys.path.insert(0, str(folder))
    return importlib.import_module(name)


class BenchRank(NamedTuple):
    """The place of a bench's own process among its ranks."""

    store: str
    rank: int
    world_size: int
    device: torch.device
    threads: int

    def join(self) -> None:
        """Set this process up, and join the other ranks."""
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        warnings.simplefilter("ignore", FutureWarning)  # arcface_torch uses old names
        warnings.filterwarnings("ignore", ".*CUDA is not available")
        torch.set_num_threads(self.threads)
        if on_gpu := self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        dist.init_process_group("nccl" if on_gpu else "gloo", self.store, None, self.world_size, self.rank)
