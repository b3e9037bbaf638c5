"""A detector's network with its architecture, as one safetensors file."""

import os
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..models.files.metadata import DETECTOR_VERSION_KEY, refuse_newer
from ..runtime.errors import InputError
from ..runtime.files import atomic
from ..runtime.run_files import MODEL_FILE
from ..runtime.settings import at_home
from .choice import DEFAULT
from .networks.architecture import Architecture, architecture_for
from .networks.compact import Compact
from .networks.faceboxes import FaceBoxes
from .networks.landmark_cnn import LandmarkCnn

SHIPPED = Path(__file__).with_name("default.safetensors")
VERSION_KEY, VERSION = DETECTOR_VERSION_KEY, 1

Network = Compact | FaceBoxes | LandmarkCnn


def locate(name: str | os.PathLike[str]) -> Path:
    return SHIPPED if os.fspath(name) == DEFAULT else at_home(name)


def build_network(architecture: Architecture) -> Network:
    if architecture.name == "compact":
        return Compact(architecture.bins)
    return FaceBoxes() if architecture.name == "faceboxes" else LandmarkCnn()


def inference_copy(state: Mapping[str, Tensor], architecture: Architecture) -> Network:
    """float32, on the CPU, without the engine's hooks. It draws no random number from the run."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        network = build_network(architecture)
    network.load_state_dict(state)
    return network.eval()


def save_network(network: Network, architecture: Architecture, path: Path, half: bool = False) -> None:
    """`half` keeps the convolutions' weights, which are nearly all, in float16."""
    state = {
        key: (value.half() if half and value.ndim > 1 else value).cpu().contiguous().clone()
        for key, value in network.state_dict().items()
    }
    metadata = {VERSION_KEY: str(VERSION), "architecture": architecture.model_dump_json()}
    with atomic(path) as draft:
        draft.write_bytes(safetensors.torch.save(state, metadata))


def load_network(name: str | os.PathLike[str]) -> tuple[Network, Architecture]:
    """From a run folder, a safetensors file, or `default`."""
    path = locate(name)
    if os.path.isfile(path / MODEL_FILE):  # noqa: PTH113 (Path's can raise)
        path /= MODEL_FILE
    try:
        state, architecture = (_read_checkpoint if os.path.isdir(path) else _read_file)(path)  # noqa: PTH112
        return inference_copy(state, architecture), architecture
    except (ValidationError, RuntimeError) as error:
        raise InputError(
            f"{path}: holds no detector that this svface knows. Give a run of `svface detector train`."
        ) from error


def require_known_version(metadata: Mapping[str, str], name: str | Path) -> None:
    refuse_newer(name, "detector", metadata.get(VERSION_KEY, ""), VERSION)


def _read_file(path: Path) -> tuple[dict[str, Tensor], Architecture]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        require_known_version(metadata, path)
        architecture = Architecture.model_validate_json(metadata.get("architecture", ""))
        return safetensors.torch.load_file(path), architecture
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path}: cannot be read as a detector's weights ({error}). "
            f"Give a detector's run folder, its {MODEL_FILE}, or `default`."
        ) from error


def _read_checkpoint(run: Path) -> tuple[dict[str, Tensor], Architecture]:
    from ..checkpoints.history import load_backbone

    state, config = load_backbone(run)
    return state, architecture_for(config["model"]["name"], config["loss"].get("box", ""))
