"""Every network by name. Torch is imported only when one is built, so checking a config stays quick."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

    from .settings import ModelSettings

# Name -> module, function and its own arguments. Each function also takes dim, side and dropout.
NETWORKS: dict[str, tuple[str, str, dict[str, object]]] = {
    "r18": ("iresnet", "iresnet", {"depths": (2, 2, 2, 2)}),
    "r34": ("iresnet", "iresnet", {"depths": (3, 4, 6, 3)}),
    "r50": ("iresnet", "iresnet", {"depths": (3, 4, 14, 3)}),
    "r100": ("iresnet", "iresnet", {"depths": (3, 13, 30, 3)}),
    "r200": ("iresnet", "iresnet", {"depths": (6, 26, 60, 6)}),
    "mbf": ("mobilefacenet", "mobilefacenet", {"width": 128, "depths": (0, 4, 6, 2)}),
    "mbf_large": ("mobilefacenet", "mobilefacenet", {"width": 256, "depths": (2, 8, 12, 4)}),
    "small": ("small", "small", {}),
    "tiny": ("small", "tiny", {}),
}


def build_backbone(settings: ModelSettings) -> nn.Module:
    """A fresh network: scaled NCHW images in, raw [N, dim] embeddings out."""
    module, function, arguments = NETWORKS[settings.name]
    build = getattr(import_module(f".{module}", __package__), function)
    return build(dim=settings.dim, side=settings.side, dropout=settings.dropout, **arguments)
