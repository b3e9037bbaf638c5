"""arcface_torch's model.pt: a backbone's bare state, which says nothing of the network that it fits."""

import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..backbones.registry import NETWORKS, build_backbone
from ..backbones.settings import ModelSettings
from ..runtime.errors import InputError
from ..runtime.files import atomic
from .metadata import VERSION_KEY

SUFFIXES = (".pt", ".pth")
# For each of its families, a tensor that is as long as an embedding.
LAST_KEYS = {"iresnet": "features.bias", "mobilefacenet": "features.layers.3.bias", "vit": "feature.3.bias"}


def read_pickled_data(path: Path) -> Any:
    """Tensors and plain containers only. A large file is mapped, so only what is used is read."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about pickles that it goes on to refuse
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path}: is damaged, or asks for more than tensors, and was not run. "
            "Give a file that holds only a state_dict, such as arcface_torch's model.pt."
        ) from error
    except Exception as error:  # torch documents no closed set of errors for damaged files
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"{path}: cannot be read as a torch file ({cause}). Copy it again.") from error


def read_model_pt(path: Path) -> tuple[dict[str, Tensor], ModelSettings]:
    """Also takes the backbone in a checkpoint_gpu_N.pt, and one saved from inside DDP."""
    stored = read_pickled_data(path)
    stored = stored.get("state_dict_backbone", stored) if isinstance(stored, dict) else {}
    tensors = stored.items() if isinstance(stored, dict) else ()
    state = {str(key).removeprefix("module."): value for key, value in tensors if isinstance(value, Tensor)}
    for name, (family, _, _) in NETWORKS.items():
        if (last := state.get(LAST_KEYS.get(family, ""))) is not None:
            settings = ModelSettings(name=name).model_copy(update={"dim": last.numel()})
            if fits(state, settings):
                return state, settings
    raise InputError(
        f"{path}: holds none of arcface_torch's networks (r18 to r200, mbf, mbf_large, vit_t to vit_h). "
        "Give its model.pt, or an .onnx file of the network."
    )


def write_model_pt(state: Mapping[str, Tensor], settings: ModelSettings, path: Path) -> None:
    usual = ModelSettings()
    if NETWORKS[settings.name][0] not in LAST_KEYS:
        raise InputError(
            f"{path}: not written, because arcface_torch has no {settings.name}. Export to .onnx."
        )
    if (settings.side, settings.preprocessing) != (usual.side, usual.preprocessing):
        raise InputError(
            f"{path}: not written, because arcface_torch would give it {usual.side}-pixel crops as "
            f"{usual.preprocessing}, and it takes {settings.side} as {settings.preprocessing}. "
            "Export to .onnx."
        )
    marked = OrderedDict(state)
    vars(marked)["_metadata"] = {VERSION_KEY: {}}  # in the one place that load_state_dict passes over
    with atomic(path) as draft, draft.open("wb") as file:
        torch.save(marked, file)


def fits(state: Mapping[str, Tensor], settings: ModelSettings) -> bool:
    def shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
        return {key: value.shape for key, value in tensors.items() if "num_batches_tracked" not in key}

    with torch.device("meta"):
        return shapes(build_backbone(settings).state_dict()) == shapes(state)
