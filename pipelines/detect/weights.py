"""A detector's network with its architecture, as one safetensors file."""

import os
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from ..runtime.files import Check, atomic
from ..runtime.permissions import Sources
from .files import VERSION, VERSION_KEY, locate, read_architecture, reading_weights
from .networks.architecture import Architecture, architecture_for
from .networks.compact import Compact
from .networks.faceboxes import FaceBoxes
from .networks.landmark_cnn import LandmarkCnn

Network = Compact | FaceBoxes | LandmarkCnn


def build_network(architecture: Architecture) -> Network:
    if architecture.name == "compact":
        return Compact(architecture.bins)
    return FaceBoxes() if architecture.name == "faceboxes" else LandmarkCnn()


def inference_copy(state: Mapping[str, Tensor], architecture: Architecture) -> Network:
    """Return a float32 copy on the CPU, without the engine's hooks and without drawing random numbers."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        network = build_network(architecture)
    network.load_state_dict(state)
    return network.eval()


def save_network(
    network: Network,
    architecture: Architecture,
    path: Path,
    half: bool = False,
    check: Check | None = None,
    sources: Sources = (),
) -> None:
    """Save a detector as safetensors. `half` stores the convolutions, nearly all its weights, in float16."""
    state = {
        key: (value.half() if half and value.ndim > 1 else value).cpu().contiguous().clone()
        for key, value in network.state_dict().items()
    }
    metadata = {VERSION_KEY: str(VERSION), "architecture": architecture.model_dump_json()}
    with atomic(path, sources, check) as draft:
        draft.write_bytes(safetensors.torch.save(state, metadata))


def load_network(name: str | os.PathLike[str]) -> tuple[Network, Architecture]:
    """Load a run folder, a safetensors file, or `default`."""
    path = locate(name)
    with reading_weights(path):
        if os.path.isdir(path):  # noqa: PTH112 (Path's can raise)
            from ..checkpoints.checkpoint import NETWORK
            from ..checkpoints.history import checkpoint_in

            checkpoint = checkpoint_in(path)
            state, config = checkpoint.read(NETWORK), checkpoint.manifest.config
            architecture = architecture_for(config["model"]["name"], config["loss"].get("box", ""))
        else:
            architecture, state = read_architecture(path), safetensors.torch.load_file(path)
        return inference_copy(state, architecture), architecture
