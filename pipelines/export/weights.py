"""A backbone with its settings, as one safetensors file."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..backbones.registry import build_backbone
from ..backbones.settings import ModelSettings
from ..runtime.errors import InputError
from ..runtime.files import atomic
from .metadata import describe, read_settings

MODEL_FILE = "model.safetensors"


def save_model(backbone: nn.Module, settings: ModelSettings, path: Path) -> None:
    state = {
        key: (value.float() if value.is_floating_point() else value).cpu().contiguous().clone()
        for key, value in backbone.state_dict().items()
    }
    with atomic(path) as draft:
        draft.write_bytes(safetensors.torch.save(state, describe(settings)))


def load_model(path: Path) -> tuple[nn.Module, ModelSettings]:
    """The network in a safetensors file or a run folder: float32, on the CPU, in evaluation mode."""
    try:
        if (path / MODEL_FILE).exists():
            path = path / MODEL_FILE
        state, settings = _read_checkpoint(path) if path.is_dir() else _read_file(path)
    except OSError as error:
        raise InputError(
            f"{path}: cannot be read ({error.strerror}). Check the path and its access."
        ) from error
    try:
        return inference_copy(state, settings), settings
    except RuntimeError as error:
        raise InputError(
            f"{path}: its weights do not fit the network that it names, {settings.name} with "
            f"dim {settings.dim} and side {settings.side}. Export the model again from its run."
        ) from error


def inference_copy(state: Mapping[str, Tensor], settings: ModelSettings) -> nn.Module:
    """A float32 network on the CPU, in evaluation mode, that shares nothing with the one in training.

    Building it anew leaves the engine's hooks and precision behind. It draws no random number from the run.
    """
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        backbone = build_backbone(settings)
    backbone.load_state_dict(state)
    return backbone.eval()


def _read_file(path: Path) -> tuple[dict[str, Tensor], ModelSettings]:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder. Give a run folder or an exported model.")
    if path.suffix.lower() == ".onnx":
        raise InputError(f"{path}: is ONNX already. Give its run folder or its {MODEL_FILE}.")
    try:
        with safe_open(path, "pt") as file:
            settings = read_settings(file.metadata() or {}, path)
        return safetensors.torch.load_file(path), settings
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path}: cannot be read as a safetensors model ({error}). "
            f"Give a run folder or a whole copy of its {MODEL_FILE}."
        ) from error


def _read_checkpoint(run: Path) -> tuple[dict[str, Tensor], ModelSettings]:
    from ..train.history import load_backbone  # a finished model needs none of the training code

    state, config = load_backbone(run)
    return state, ModelSettings.model_validate(config["model"])
