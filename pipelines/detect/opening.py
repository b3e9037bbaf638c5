"""Opening the detector that a user chose. torch is imported only where onnxruntime cannot run it."""

from __future__ import annotations

import logging
import os
from functools import partial

from ..models.files.session import is_onnx
from ..runtime.errors import InputError
from ..runtime.hardware.device import AnyDevice, Device, choose_device
from ..runtime.libraries import is_installed, require_torch
from . import compact_graph
from .choice import DetectorChoice
from .detector import Detector, Landmarker, Proposer
from .files import detector_stamp, locate, read_architecture
from .onnx_backend import open_onnx

log = logging.getLogger(__name__)


def open_detector(
    choice: DetectorChoice | str | os.PathLike[str] | None = None,
    device: AnyDevice | str | None = None,
    *,
    landmarks: bool = False,
) -> Detector:
    """Open a detector: by default the shipped one, on a GPU if there is one.

    With `landmarks`, a detector that finds only boxes is refused.
    """
    if not isinstance(choice, DetectorChoice):
        choice = DetectorChoice() if choice is None else DetectorChoice(choice)
    device, stamp = choose_device(device), detector_stamp(choice)
    proposer = _proposer(os.fspath(choice.detector), device, choice.precision)
    landmarker = _landmarker(os.fspath(choice.landmark_cnn), device) if choice.landmark_cnn else None
    if landmarks and not (landmarker or proposer.has_landmarks):
        raise InputError(
            f"{choice.detector}: finds no landmarks, and alignment needs them. "
            "Add --landmark-cnn with a run of `svface detector train landmarks`."
        )
    return Detector(proposer, landmarker, max(proposer.fixed_size or [choice.side]), choice.min_score, stamp)


def _proposer(name: str, device: Device, precision: str) -> Proposer:
    path = locate(name)
    if is_onnx(path):
        if precision != "float32":
            log.warning(
                "%s: an ONNX file computes in its own types, so --precision has no effect on it.", name
            )
        return open_onnx(path, name, device)
    fits_graph = not os.path.isdir(path) and read_architecture(path) == compact_graph.ARCHITECTURE  # noqa: PTH112
    # onnxruntime is faster than torch on a CPU.
    if fits_graph and (device.type == "cpu" or not is_installed("torch")):
        return open_onnx(compact_graph.graph_with_weights(path), name, device)
    require_torch(name, "Or give an .onnx file from `svface detector export`.")
    import torch

    from .export import as_onnx
    from .networks.compact import Compact
    from .networks.landmark_cnn import LandmarkCnn
    from .torch_backend import TorchProposer
    from .weights import load_network

    network, _ = load_network(path.absolute())
    if isinstance(network, LandmarkCnn):
        raise InputError(f"{name}: is a landmark CNN, and finds no faces. Give it as --landmark-cnn.")
    if isinstance(network, Compact) and device.type == "cpu":
        return open_onnx(as_onnx(network, for_package=False), name, device)
    return TorchProposer(network, torch.device(str(device)), getattr(torch, precision))


def _landmarker(name: str, device: Device) -> Landmarker:
    require_torch("--landmark-cnn")
    from .networks.landmark_cnn import LandmarkCnn
    from .torch_backend import find_landmarks
    from .weights import load_network

    network, architecture = load_network(name)
    if not isinstance(network, LandmarkCnn):
        raise InputError(
            f"--landmark-cnn: {name} is the {architecture.name} detector. "
            "Give a run of `svface detector train landmarks`."
        )
    return partial(find_landmarks, network.to(str(device)))
