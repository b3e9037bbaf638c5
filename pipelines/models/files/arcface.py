"""Writing arcface_torch's model.pt: a bare state dict, which does not name its network."""

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ...runtime.errors import InputError
from ...runtime.files import Check, atomic
from ...runtime.permissions import Sources
from ..registry import NETWORKS
from ..settings import ModelSettings
from .metadata import VERSION_KEY
from .torch_files import ARCFACE_TORCH


def write_model_pt(
    state: Mapping[str, Tensor],
    settings: ModelSettings,
    path: Path,
    check: Check | None = None,
    sources: Sources = (),
) -> None:
    default = ModelSettings()
    if settings.name not in NETWORKS or NETWORKS[settings.name][0] not in ARCFACE_TORCH:
        raise InputError(
            f"{path}: not written, because arcface_torch has no {settings.name}. Export to .onnx."
        )
    if (settings.side, settings.preprocessing) != (default.side, default.preprocessing):
        raise InputError(
            f"{path}: not written, because arcface_torch would give it {default.side}-pixel crops as "
            f"{default.preprocessing}, and it takes {settings.side} as {settings.preprocessing}. "
            "Export to .onnx."
        )
    marked = OrderedDict(state)
    vars(marked)["_metadata"] = {VERSION_KEY: {}}  # the one place that load_state_dict ignores
    with atomic(path, sources, check) as draft, draft.open("wb") as file:
        torch.save(marked, file)
