"""The backbones by name. Torch is imported only when one is built, so checking a config stays quick."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import nn

# A module, a function in it and its own arguments. Each function also takes dim, side and dropout.
Recipe = tuple[str, str, dict[str, object]]


class NetworkSettings(Protocol):
    """What the registry reads of a config's `model` section."""

    @property
    def name(self) -> str: ...
    @property
    def dim(self) -> int: ...
    @property
    def side(self) -> int: ...
    @property
    def dropout(self) -> float: ...


def _vit(width: int, depth: int, drop_path: float, masked: float) -> Recipe:
    return (
        "vit",
        "VisionTransformer",
        {"width": width, "depth": depth, "drop_path": drop_path, "masked": masked},
    )


NETWORKS: dict[str, Recipe] = {
    "r18": ("iresnet", "iresnet", {"depths": (2, 2, 2, 2)}),
    "r34": ("iresnet", "iresnet", {"depths": (3, 4, 6, 3)}),
    "r50": ("iresnet", "iresnet", {"depths": (3, 4, 14, 3)}),
    "r100": ("iresnet", "iresnet", {"depths": (3, 13, 30, 3)}),
    "r200": ("iresnet", "iresnet", {"depths": (6, 26, 60, 6)}),
    "mbf": ("mobilefacenet", "mobilefacenet", {"width": 128, "depths": (0, 4, 6, 2)}),
    "mbf_large": ("mobilefacenet", "mobilefacenet", {"width": 256, "depths": (2, 8, 12, 4)}),
    "vit_t": _vit(256, 12, drop_path=0.1, masked=0.1),
    "vit_t_dp005_mask0": _vit(256, 12, drop_path=0.05, masked=0),
    "vit_s": _vit(512, 12, drop_path=0.1, masked=0.1),
    "vit_s_dp005_mask_0": _vit(512, 12, drop_path=0.05, masked=0),
    "vit_b": _vit(512, 24, drop_path=0.1, masked=0.1),
    # arcface_torch masks a tenth of the patches whenever it masks any, whatever these two names say.
    "vit_b_dp005_mask_005": _vit(512, 24, drop_path=0.05, masked=0.1),
    "vit_l_dp005_mask_005": _vit(768, 24, drop_path=0.05, masked=0.1),
    "vit_h": _vit(1024, 48, drop_path=0.1, masked=0),
    "attention56": ("attention", "attention56", {}),
    "attention_irse": ("attention", "attention_irse", {}),
    "small": ("small", "small", {}),
    "tiny": ("small", "tiny", {}),
}


def build_backbone(settings: NetworkSettings) -> nn.Module:
    """A randomly initialised backbone, which maps normalised NCHW images to raw [N, dim] embeddings."""
    module, function, arguments = NETWORKS[settings.name]
    build = getattr(import_module(f".backbones.{module}", __package__), function)
    return build(dim=settings.dim, side=settings.side, dropout=settings.dropout, **arguments)
