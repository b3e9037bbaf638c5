"""The compact detector as ONNX in insightface's convention, checked against torch before it is written."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..models.files.exported import Exported
from ..models.files.onnx import kind_to_write, require_finite, traced
from ..runtime.errors import InputError, SvfaceError
from ..runtime.files import Check, atomic
from .files import SHIPPED, VERSION, VERSION_KEY, locate
from .networks.architecture import MEAN, STD, STRIDES
from .networks.compact import Compact
from .onnx_backend import open_onnx
from .torch_backend import TorchProposer
from .weights import load_network, save_network

CHECKED_SIZES = (128, 128), (160, 288)
TOLERANCE = 1e-2  # in scores, and in pixels; float32 sums in another order differ by about 1e-4
OUTPUTS = [f"{kind}_{stride}" for kind in ("scores", "boxes", "landmarks") for stride in STRIDES]
METADATA = {VERSION_KEY: str(VERSION), "preprocessing": f"RGB, NCHW, float32, (x - {MEAN}) / {STD}"}


class _Insightface(nn.Module):
    """The network with insightface's outputs for each stride: scores, box distances and landmark offsets.

    insightface's package takes one image, and two anchors per cell. The second is given a score of 0.
    """

    def __init__(self, network: Compact, for_package: bool) -> None:
        super().__init__()
        self.network, self.for_package = network, for_package

    def forward(self, images: Tensor) -> list[Tensor]:
        logits, numbers, landmarks = zip(*map(self.network.parts, self.network.levels(images)), strict=True)
        signs = images.new_tensor([-1, -1, 1, 1])
        scores = [each.sigmoid()[..., None] for each in logits]
        outputs = [*scores, *(signs * self.network.box_offsets(each) for each in numbers), *landmarks]
        if not self.for_package:
            return outputs
        widths = [width for width in (1, 4, 10) for _ in STRIDES]
        doubled = [
            torch.cat([each, each * float(width > 1)], 2) for each, width in zip(outputs, widths, strict=True)
        ]
        return [each.reshape(-1, width) for each, width in zip(doubled, widths, strict=True)]


def as_onnx(network: Compact, for_package: bool, **options: bool) -> bytes:
    """Serialise the network as ONNX, with any `options` of `torch.onnx.export`.

    Unless it is for insightface's package, the model takes batches and has one anchor per cell.
    """
    batch = {} if for_package else {0: "batch"}
    inputs = {"images": batch | {2: "height", 3: "width"}}
    outputs = {name: batch | {len(batch): f"anchors_{name.split('_')[1]}"} for name in OUTPUTS}
    wrapped = _Insightface(network, for_package).eval()
    return traced(wrapped, torch.zeros(1, 3, 64, 96), inputs, outputs, METADATA, **options)


def export_detector(
    model: str | Path, out: Path, *, half: bool = False, check: Check | None = None
) -> Exported:
    """Write a run folder, a safetensors file or `default` as the kind of file that `out` names."""
    kind = kind_to_write(out)
    network, architecture = load_network(model)
    require_finite(network, out)
    sources = {locate(model)} - {SHIPPED}  # which is public, wherever it is installed
    if kind == ".safetensors":
        save_network(network, architecture, out, half, check, sources)
        return Exported(out, _weight_gap(network, out))
    if half:
        raise InputError(f"--half: is for a .safetensors file, not for {out}. Drop it.")
    if not isinstance(network, Compact):
        raise InputError(
            f"{model}: is the {architecture.name} network, and insightface's convention can hold only the "
            "compact one. End the name in .safetensors, which svface's --detector takes."
        )
    content = as_onnx(network, for_package=True)
    if not (error := _largest_error(content, network)) <= TOLERANCE:
        raise SvfaceError(
            f"{out}: not written, because onnxruntime's faces differ from torch's by {error:.2g} "
            f"(the limit is {TOLERANCE}). Try the versions in svface's constraints.txt."
        )
    with atomic(out, sources, check) as draft:
        draft.write_bytes(content)
    return Exported(out, error)


def _weight_gap(network: nn.Module, path: Path) -> float:
    saved = load_network(path)[0].state_dict()
    return max(float((value - saved[key]).abs().max()) for key, value in network.state_dict().items())


def _largest_error(content: bytes, network: Compact) -> float:
    cpu, errors = torch.device("cpu"), []
    exported, original = open_onnx(content, "the export", cpu), TorchProposer(network, cpu)
    for size in CHECKED_SIZES:
        noise = np.random.default_rng(0).integers(0, 256, (1, *size, 3), np.uint8)
        actual, expected = exported(noise, 0.0)[0].rows(slice(None, None, 2)), original(noise, 0.0)[0]
        errors += [np.abs(one - other).max() for one, other in zip(actual, expected, strict=True)]
    return float(np.max(errors))
