"""What the head is measured against: Partial FC as published, and a user's own copy of arcface_torch."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...runtime.errors import InputError

MARGIN, SCALE = 0.35, 30.0


class Published(nn.Module):
    """An et al. 2022 on one rank: the plain formula, with no support vectors, on sampled rows.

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
            self.sampled = (
                priority.topk(max(self.count, len(labels.unique())), sorted=False).indices.sort().values
            )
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


def peer_head(folder: Path, classes: int, dim: int, sample_rate: float, device: torch.device) -> nn.Module:
    """PartialFC_V2 with CosFace. It runs the checkout's code and patches torch: use a process of its own."""
    if device.type == "cpu":
        torch.Tensor.cuda = lambda self, *_: self  # type: ignore[method-assign]
    margin = _load(folder / "losses.py").CombinedMarginLoss(SCALE, 1.0, 0.0, MARGIN)
    return _load(folder / "partial_fc_v2.py").PartialFC_V2(margin, dim, classes, sample_rate)


def _load(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"peer_{path.stem}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
