"""Any of timm's networks, with an embedding layer in place of its classifier."""

import logging
from copy import deepcopy
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.errors import InputError, first_line
from ..preprocessing import rgb
from ..registry import TIMM
from ..settings import ModelSettings

log = logging.getLogger(__name__)

# Options also come from model files, and these would make timm read files or change what it returns.
RESERVED = (
    "checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay", "cache_dir", "num_classes",
    "features_only",
)  # fmt: skip


class TimmNetwork(nn.Module):
    """A network of timm's as a backbone.

    It converts its input from the run's preprocessing to the one that timm states for the network.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        name, options, side = settings.name.removeprefix(TIMM), deepcopy(settings.options), settings.side
        self.name, self.bgr = name, settings.bgr
        if reserved := [key for key in RESERVED if key in options]:
            raise InputError(f"model.options.{reserved[0]}: svface does not pass this to timm. Remove it.")
        if not isinstance(options.get("pretrained", False), bool):
            raise InputError("model.options.pretrained: must be true or false.")
        stated = _pretrained_config(name)
        size = {"img_size": side} if stated.fixed_input_size else {}
        self.arguments = {**size, **options, "num_classes": 0}
        self.trunk = _timm().create_model(name, **self.arguments | {"pretrained": False})

        mean, std = (torch.tensor(rgb(each)) for each in (settings.mean, settings.std))
        their_mean, their_std = 255 * torch.tensor(stated.mean), 255 * torch.tensor(stated.std)
        self.register_buffer("scale", (std / their_std).view(3, 1, 1))
        self.register_buffer("shift", ((mean - their_mean) / their_std).view(3, 1, 1))
        with torch.no_grad():
            features = self.trunk.eval()(torch.zeros(1, 3, side, side)).numel()
        dim, dropout = settings.dim, settings.dropout
        self.embedding = nn.Sequential(
            nn.Flatten(), nn.Dropout(dropout), nn.Linear(features, dim, bias=False), nn.BatchNorm1d(dim)
        )

    def forward(self, images: Tensor) -> Tensor:
        images = images.flip(1) if self.bgr else images
        return self.embedding(self.trunk(images * self.scale + self.shift))


def load_pretrained(network: nn.Module) -> None:
    """At a run's first step, load the weights that `model.options.pretrained` asks timm for.

    They are downloaded, or taken from the Hugging Face cache.
    """
    if not (isinstance(network, TimmNetwork) and network.arguments.get("pretrained")):
        return
    if not _pretrained_config(network.name).has_weights:
        raise InputError(
            f"model.options.pretrained: timm has no pretrained weights for {network.name}. "
            "Choose one of timm.list_pretrained(), or remove the option."
        )
    try:
        with torch.random.fork_rng(devices=[]):
            pretrained = _timm().create_model(network.name, **network.arguments)
    except Exception as error:  # timm, huggingface_hub and its HTTP client share no narrower base
        raise InputError(
            f"model.options.pretrained: the weights of {network.name} cannot be loaded "
            f"({first_line(error)}). On a node without internet access, download them first to a "
            "shared HF_HOME."
        ) from error
    network.trunk.load_state_dict(pretrained.state_dict())
    log.info("Starting from timm's pretrained %s. The embedding layer and the head are new.", network.name)


def _timm() -> Any:
    try:
        with torch.device("cpu"):  # the caller may be building on the meta device
            import timm
    except ImportError as error:
        raise InputError(
            f"model.name: a timm network needs timm ({error}). Run `pip install timm`."
        ) from error
    return timm


def _pretrained_config(name: str) -> Any:
    """Return timm's pretrained config for a network.

    Only names in timm's registry pass, so that a name in a model file cannot start a download.
    """
    timm, (architecture, _, tag) = _timm(), name.partition(".")
    if not timm.is_model(architecture) or (tag and name not in timm.list_models(include_tags=True)):
        nearest = get_close_matches(name, timm.list_models(include_tags=bool(tag)), n=1)
        hint = f"Did you mean timm:{nearest[0]}?" if nearest else "timm.list_models() lists them."
        raise InputError(f"model.name: timm {timm.__version__} has no network {name!r}. {hint}")
    return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
