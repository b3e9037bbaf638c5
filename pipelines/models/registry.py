"""The backbones by name. It does not import torch, so checking a config stays quick."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ..runtime.errors import InputError

if TYPE_CHECKING:
    from torch import nn

# A module, a function in it and its own arguments. Each function also takes dim, side and dropout.
Recipe = tuple[str, str, dict[str, object]]
Factory = Callable[..., "nn.Module"]

TIMM = "timm:"


def _vit(width: int, depth: int, drop_path: float, masked: float) -> Recipe:
    arguments: dict[str, object] = {"width": width, "depth": depth, "drop_path": drop_path, "masked": masked}
    return "vit", "VisionTransformer", arguments


NETWORKS: dict[str, Recipe] = {
    "r18": ("iresnet", "iresnet", {"depths": (2, 2, 2, 2)}),
    "r34": ("iresnet", "iresnet", {"depths": (3, 4, 6, 3)}),
    "r50": ("iresnet", "iresnet", {"depths": (3, 4, 14, 3)}),
    "r100": ("iresnet", "iresnet", {"depths": (3, 13, 30, 3)}),
    "r200": ("iresnet", "iresnet", {"depths": (6, 26, 60, 6)}),
    "ir18": ("ir", "ir", {"depths": (2, 2, 2, 2)}),
    "ir50": ("ir", "ir", {"depths": (3, 4, 14, 3)}),
    "ir101": ("ir", "ir", {"depths": (3, 13, 30, 3)}),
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
    "medium": ("small", "medium", {}),
    "small": ("small", "small", {}),
    "tiny": ("small", "tiny", {}),
}


_registered: dict[str, Factory] = {}


def register_backbone(name: str, factory: Factory) -> None:
    """Make `model.name=NAME` build the network that `factory` returns, in this process.

    The factory gets `dim`, `side`, `dropout` and the keys of `model.options` as keywords. It returns a new
    module that maps [N, 3, side, side] images to [N, dim] embeddings. Model files of that name then load too.
    """
    if not isinstance(name, str) or not name or not callable(factory):
        raise InputError("register_backbone: give a name, and a function or class that builds the network.")
    if name in NETWORKS or name.startswith(TIMM):
        raise InputError(f"register_backbone: {name!r} is a built-in name. Choose another.")
    _registered[name] = factory


def registered_backbones() -> dict[str, Factory]:
    return dict(_registered)


def is_known(name: str) -> bool:
    """Return whether the network can be built without importing a module that its name chooses."""
    return name in NETWORKS or name in _registered or name.startswith(TIMM)
