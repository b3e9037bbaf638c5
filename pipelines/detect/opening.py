"""From a user's choice to a detector that is ready on a device."""

import logging
import os

import torch

from ..models.files.session import is_onnx
from ..runtime.errors import InputError
from ..runtime.job import default_device
from .choice import DetectorChoice
from .detector import Detector, Proposer
from .export import as_onnx
from .networks.compact import Compact
from .networks.landmark_cnn import LandmarkCnn
from .onnx_backend import open_onnx
from .torch_backend import TorchLandmarker, TorchProposer
from .weights import load_network, locate

log = logging.getLogger(__name__)


def open_detector(
    choice: DetectorChoice | str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    *,
    landmarks: bool = False,
) -> Detector:
    """By default the shipped one, on a GPU if there is any. `landmarks` refuses one that finds none."""
    if not isinstance(choice, DetectorChoice):
        choice = DetectorChoice() if choice is None else DetectorChoice(choice)
    device = default_device() if device is None else torch.device(device)
    proposer, landmarker = _proposer(os.fspath(choice.detector), device, choice.precision), None
    if choice.landmark_cnn:
        network, architecture = load_network(choice.landmark_cnn)
        if not isinstance(network, LandmarkCnn):
            raise InputError(
                f"--landmark-cnn: {choice.landmark_cnn} is the {architecture.name} detector. "
                "Give a run of `svface detector train landmarks`."
            )
        landmarker = TorchLandmarker(network.to(device), device)
    elif landmarks and not proposer.has_landmarks:
        raise InputError(
            f"{choice.detector}: finds no landmarks, and alignment needs them. "
            "Add --landmark-cnn with a run of `svface detector train landmarks`."
        )
    return Detector(proposer, landmarker, max(proposer.fixed_size or [choice.side]), choice.min_score)


def _proposer(name: str, device: torch.device, precision: str) -> Proposer:
    if is_onnx(locate(name)):
        if precision != "float32":
            log.warning(
                "%s: an ONNX file computes in its own types, so --precision has no effect on it.", name
            )
        return open_onnx(locate(name), name, device)
    network, _ = load_network(name)
    if isinstance(network, LandmarkCnn):
        raise InputError(f"{name}: is a landmark CNN, and finds no faces. Give it as --landmark-cnn.")
    if isinstance(network, Compact) and device.type == "cpu":  # where onnxruntime is the faster
        return open_onnx(as_onnx(network, for_package=False), name, device)
    return TorchProposer(network, device, getattr(torch, precision))
