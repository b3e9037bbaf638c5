"""Any recognition ONNX file as an Embedder: svface's own, or one in insightface's convention."""

from pathlib import Path

import numpy as np
import onnx
import torch

from ..export.metadata import VERSION_KEY, read_settings
from ..export.session import open_session
from ..runtime.errors import InputError
from .embedder import Embedder

REMEDY = "Give a recognition model: one float32 input [N, 3, side, side] and one output [N, dim]."


def onnx_embedder(path: Path, device: torch.device) -> Embedder:
    try:
        session = open_session(path, device)
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise InputError(f"{path}: cannot be opened as ONNX ({error}). Copy or export it again.") from error
    inputs, outputs = session.get_inputs(), session.get_outputs()
    match [entry.shape for entry in inputs], [len(entry.shape) for entry in outputs]:
        case [[batch, 3, int(side), width]], [2] if side == width and inputs[0].type == "tensor(float)":
            pass
        case shapes, _:
            raise InputError(f"{path}: takes {shapes} and has {len(outputs)} output(s). {REMEDY}")

    def run(images: np.ndarray) -> np.ndarray:
        try:
            return session.run(None, {inputs[0].name: images})[0]
        except Exception as error:
            raise InputError(f"{path}: fails on a batch of {len(images)} ({error}). {REMEDY}") from error

    def run_fixed(images: np.ndarray) -> np.ndarray:
        """Many exported files take one batch size only."""
        filled = np.resize(images, (-(-len(images) // batch), batch, 3, side, side))
        return np.concatenate([run(chunk) for chunk in filled])[: len(images)]

    network = run_fixed if isinstance(batch, int) and batch > 0 else run
    dim = network(np.zeros((1, 3, side, side), np.float32)).shape[1]
    return Embedder(network, dim, side, *_scaling(path, session.get_modelmeta().custom_metadata_map))


def _scaling(path: Path, metadata: dict[str, str]) -> tuple[float, float]:
    if VERSION_KEY in metadata:
        settings = read_settings(metadata, path)
        return settings.mean, settings.std
    # insightface's rule: models that came from MXNet scale their input themselves, in nodes named so.
    names = [node.name for node in onnx.load(path, load_external_data=False).graph.node[:8]]
    subtracts = any(name.startswith(("Sub", "_minus")) for name in names)
    multiplies = any(name.startswith(("Mul", "_mul")) for name in names)
    return (0.0, 1.0) if subtracts and multiplies else (127.5, 127.5)
