"""ONNX files in insightface's recognition convention, checked against torch before they are written."""

import io
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from ...runtime.errors import InputError, SvfaceError, first_line
from ...runtime.files import Check, atomic, publish, settle_access
from ...runtime.permissions import Sources, copy_access
from ..preprocessing import Overrides
from ..settings import ModelSettings
from .arcface import write_model_pt
from .exported import Exported
from .metadata import describe_onnx
from .model_input import scaled
from .session import open_session
from .weights import inference_copy, locate_weights, read_model, save_model

log = logging.getLogger(__name__)

OPSET = 17
MOST_IN_ONE_FILE = 2_000_000_000  # ONNX holds 2 GiB. Past this, the weights go to NAME.onnx.data
CHECKED_BATCHES = (1, 2, 4)
# Float32 sums in another order differ by about 1e-6 of an embedding's L2 norm, and by more in the deepest
# networks. An error of 1e-3 moves no cosine by more than 0.002, under half a step of the threshold grid.
TOLERANCE = 1e-3

Axes = dict[str, dict[int, str]]
AXES: tuple[Axes, Axes] = {"images": {0: "batch"}}, {"embeddings": {0: "batch"}}


def export_model(
    model: Path, out: Path, overrides: Overrides | None = None, check: Check | None = None
) -> Exported:
    """Write a model in the format that the suffix of `out` names."""
    kind, stored = kind_to_write(out, ".pt"), read_model(model).settled(overrides or Overrides())
    backbone, sources = stored.network(), [locate_weights(model)]
    if kind == ".onnx":
        return Exported(out, export_onnx(backbone, stored.settings, out, stored.provenance, check, sources))
    require_finite(backbone, out)
    if kind == ".pt":
        write_model_pt(backbone.state_dict(), stored.settings, out, check, sources)
    else:
        save_model(backbone, stored.settings, out, stored.provenance, check, sources)
    return Exported(out, 0.0)


def kind_to_write(out: Path, *more: str) -> str:
    kinds = ".onnx", ".safetensors", *more
    if out.suffix.lower() not in kinds:
        raise InputError(f"{out}: svface cannot write this format. End the name in {' or '.join(kinds)}.")
    return out.suffix.lower()


def export_onnx(
    backbone: nn.Module,
    settings: ModelSettings,
    path: Path,
    provenance: str = "",
    check: Check | None = None,
    sources: Sources = (),
) -> float:
    """Write `path`, and return the largest distance from torch's embedding, relative to its L2 norm."""
    network = inference_copy(backbone.state_dict(), settings)
    require_finite(network, path)
    shape = max(CHECKED_BATCHES), settings.side, settings.side, 3
    images = scaled(np.random.default_rng(0).integers(0, 256, shape), settings.preprocessing)
    example, metadata = torch.from_numpy(images[:1]), describe_onnx(settings, provenance)
    with atomic(path, sources) as draft:
        weights = draft.with_name(f"{path.name}.data")
        if sum(value.nbytes for value in network.state_dict().values()) < MOST_IN_ONE_FILE:
            draft.write_bytes(traced(network, example, *AXES, metadata))
        else:
            _trace(network, example, *AXES, str(draft))  # each weight goes to a file of its own
            model = onnx.load(draft)
            onnx.helper.set_model_props(model, metadata)
            onnx.save(model, draft, save_as_external_data=True, location=weights.name)
            del model
        error = _checked_error(draft, network, images, path)
        if check:  # here, since the weights are published first
            check(draft)
        if weights.exists():
            settle_access(draft, path, sources)
            copy_access(draft, weights)  # onnx ignores the umask, and hides it from the group
            publish(weights, path.resolve().with_name(weights.name))
    return error


def warn_unless_traceable(backbone: nn.Module, settings: ModelSettings) -> None:
    """Warn at the start of a run if its network cannot be exported, which would otherwise show at its end."""
    network = inference_copy(backbone.state_dict(), settings)
    with tempfile.TemporaryDirectory() as folder:
        try:
            _trace(network, torch.zeros(1, 3, settings.side, settings.side), *AXES, f"{folder}/graph.onnx")
        except SvfaceError as error:
            log.warning("The export at the end of this run will fail. %s", error)


def _checked_error(file: Path, network: nn.Module, images: np.ndarray, path: Path) -> float:
    try:
        error = _largest_error(file, network, images)
    except Exception as cause:  # onnxruntime's errors share no narrower base
        raise SvfaceError(
            f"{path}: not written, because onnxruntime cannot run it at every batch size ({cause}). "
            "In a network of your own, use x.shape[0] or -1 for the batch size, and not len(x)."
        ) from cause
    if not np.isfinite(error):
        raise SvfaceError(
            f"{path}: not written, because the network's embeddings are zero or not finite. It has "
            "diverged, or has had too few steps for its BatchNorm statistics to settle."
        )
    if error > TOLERANCE:
        raise SvfaceError(
            f"{path}: not written, because onnxruntime's embeddings differ from torch's by {error:.2g} "
            f"of their L2 norm (the limit is {TOLERANCE}). Try the versions in svface's constraints.txt. "
            "A network of your own must not branch on its input's values, or be random in evaluation mode."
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
    network: nn.Module,
    example: Tensor,
    inputs: Axes,
    outputs: Axes,
    metadata: dict[str, str],
    **options: bool,
) -> bytes:
    """Serialise a network as ONNX. `inputs` and `outputs` give each tensor's name and its dynamic axes."""
    buffer = io.BytesIO()
    _trace(network, example, inputs, outputs, buffer, **options)
    model = onnx.load_from_string(buffer.getvalue())
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def _trace(
    network: nn.Module, example: Tensor, inputs: Axes, outputs: Axes, file: io.BytesIO | str, **options: Any
) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                network,
                (example,),
                file,  # type: ignore[arg-type]
                dynamo=False,  # tracing is several times quicker, and the check catches a frozen branch
                opset_version=OPSET,
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_axes=inputs | outputs,
                **options,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error).rstrip(". ")
        raise SvfaceError(
            f"The network cannot be exported to ONNX ({cause}). Its .safetensors file still works. "
            "Replace that operation in the network's code, and export it again."
        ) from error


def _largest_error(path: Path, network: nn.Module, images: np.ndarray) -> float:
    with torch.inference_mode():
        expected = network(torch.from_numpy(images)).double()
    session = open_session(path, "cpu")
    errors = []
    for batch in CHECKED_BATCHES:
        actual = torch.from_numpy(session.run(None, {"images": images[:batch]})[0])
        errors.append((actual - expected[:batch]).norm(dim=1) / expected[:batch].norm(dim=1))
    return float(torch.cat(errors).max())
