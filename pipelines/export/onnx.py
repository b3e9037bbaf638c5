"""ONNX files in insightface's recognition convention, checked against torch before they appear."""

import io
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from ..backbones.settings import ModelSettings
from ..runtime.errors import InputError, SvfaceError
from ..runtime.files import atomic
from .metadata import describe
from .session import open_session
from .weights import inference_copy, load_model, save_model

OPSET = 17
CHECKED_BATCHES = (1, 2, 4)
# Float32 sums in another order differ by about 1e-6 of an embedding's length, and by more in the deepest
# networks. An error of 1e-3 moves no cosine by more than 0.002, under half a step of the threshold grid.
TOLERANCE = 1e-3

Axes = dict[str, dict[int, str]]


@dataclass(frozen=True)
class Exported:
    path: Path
    max_error: float
    """From `export_onnx`; 0 for safetensors, which holds the weights themselves."""


def export_model(model: Path, out: Path) -> Exported:
    """Write a run folder or a safetensors model as the kind of file that `out` names."""
    kind = kind_to_write(out)
    backbone, settings = load_model(model)
    if kind == ".onnx":
        return Exported(out, export_onnx(backbone, settings, out))
    require_finite(backbone, out)
    save_model(backbone, settings, out)
    return Exported(out, 0.0)


def kind_to_write(out: Path) -> str:
    kind = out.suffix.lower()
    if kind not in (".onnx", ".safetensors"):
        raise InputError(f"{out}: svface cannot write this kind. End the name in .onnx or .safetensors.")
    return kind


def export_onnx(backbone: nn.Module, settings: ModelSettings, path: Path) -> float:
    """Write `path`, and return the largest distance from torch's embedding as a share of its length."""
    network = inference_copy(backbone.state_dict(), settings)
    require_finite(network, path)
    shape = max(CHECKED_BATCHES), 3, settings.side, settings.side
    pixels = np.random.default_rng(0).integers(0, 256, shape)
    images = ((pixels - settings.mean) / settings.std).astype(np.float32)
    with atomic(path) as draft:
        axes = {"images": {0: "batch"}}, {"embeddings": {0: "batch"}}
        draft.write_bytes(traced(network, torch.from_numpy(images[:1]), *axes, describe(settings)))
        error = _largest_error(draft, network, images)
        if not np.isfinite(error):
            raise SvfaceError(
                f"{path}: not written, because the network's embeddings are zero or not finite. It has "
                "diverged, or has had too few steps for its BatchNorm statistics to settle."
            )
        if error > TOLERANCE:
            raise SvfaceError(
                f"{path}: not written, because onnxruntime's embeddings differ from torch's by {error:.2g} "
                f"of their length (the limit is {TOLERANCE}). Try the versions in svface's constraints.txt."
            )
    return error


def require_finite(network: nn.Module, path: Path) -> None:
    for key, value in network.state_dict().items():
        if not value.isfinite().all():
            raise InputError(
                f"{path}: not written, because the model's {key} is not finite. "
                "Its training diverged: train again with a lower train.lr."
            )


def traced(
    network: nn.Module, example: Tensor, inputs: Axes, outputs: Axes, metadata: dict[str, str]
) -> bytes:
    """A network as ONNX. `inputs` and `outputs` give each tensor's name and its dynamic axes."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            (example,),
            buffer,  # type: ignore[arg-type]
            dynamo=False,  # tracing is several times quicker, and no network has a data-dependent branch
            opset_version=OPSET,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=inputs | outputs,
        )
    model = onnx.load_from_string(buffer.getvalue())
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def _largest_error(path: Path, network: nn.Module, images: np.ndarray) -> float:
    with torch.inference_mode():
        expected = network(torch.from_numpy(images)).double()
    session = open_session(path, torch.device("cpu"))
    errors = []
    for batch in CHECKED_BATCHES:
        actual = torch.from_numpy(session.run(None, {"images": images[:batch]})[0])
        errors.append((actual - expected[:batch]).norm(dim=1) / expected[:batch].norm(dim=1))
    return float(torch.cat(errors).max())
