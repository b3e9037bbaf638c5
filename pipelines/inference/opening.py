"""The one way to open a model for inference, from any kind of file."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..data.photos.image_set import file_stamp
from ..detect.choice import DetectorChoice, require_precision
from ..detect.files import detector_checksums, detector_stamp
from ..models.files.paths import model_file, require_model
from ..models.files.session import is_onnx
from ..models.files.thresholds import with_measured_preprocessing
from ..models.preprocessing import Numbers, Overrides
from ..runtime.hardware.device import Device, choose_device
from ..runtime.hub import local_model
from ..runtime.job import Job
from ..runtime.libraries import require_torch
from .embedder import Embedder, torch_embedder
from .onnx_embedder import onnx_embedder

if TYPE_CHECKING:
    import torch

    from ..detect.detector import Detector


def open_embedder(
    model: str | os.PathLike[str],
    device: Device | torch.device | str | None = None,
    *,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    bgr: bool | None = None,
    precision: str = "float32",
) -> Embedder:
    """Open a model as a function from aligned RGB crops to L2-normalised embeddings.

    Args:
        model: a run folder, a .safetensors, .onnx or torch file, or hf://OWNER/REPO/FILE.
        device: by default a GPU, if there is one.
        mean, std: the model takes (x - mean) / std for x from 0 to 255; one number, or three for R, G, B.
        bgr: the model takes BGR. By default, these three come from its thresholds, metadata or graph.
        precision: float32, float16 or bfloat16.
    """
    path, overrides = local_model(model), Overrides.parse(mean, std, bgr)
    device = choose_device(device)
    require_precision(precision)
    while True:  # until the thresholds and the weights are of one state of the file
        before = file_stamp(model_file(path))
        completed, thresholds = with_measured_preprocessing(path, overrides)
        embedder = _open(path, device, completed, precision)
        stamp = file_stamp(embedder.file or path)
        if file_stamp(model_file(path)) == before:
            return replace(embedder, thresholds=thresholds, stamp=stamp)


def _open(path: Path, device: Device, overrides: Overrides, precision: str) -> Embedder:
    if is_onnx(path):
        return replace(onnx_embedder(path, device, overrides, precision), file=path)
    require_model(path)
    require_torch(str(path), "Or give an .onnx file, which every finished run has.")
    import torch

    from ..models.files.weights import read_model

    stored = read_model(path)
    stated, stored = stored.settings.preprocessing, stored.settled(overrides)
    embedder = torch_embedder(stored.network(), stored.settings, torch.device(str(device)), precision)
    return replace(embedder, provenance=stored.provenance, stated=stated, file=stored.file)


def same_on_all_ranks(model: Path, job: Job) -> Path:
    """Return the model that all ranks are to open. A run may save a newer checkpoint while they start."""
    if job.world_size == 1 or not os.path.isdir(model):  # noqa: PTH112 (Path's can raise)
        return model
    from ..models.files.weights import locate_weights

    weights = job.on_main(lambda: locate_weights(model))
    return weights if weights.is_dir() else model


def embedding_key(
    embedder: Embedder, flip: bool, choice: DetectorChoice | None = None, detector: Detector | None = None
) -> object:
    """Return all that embeddings depend on beside their images, to cache them under.

    It is None if a model's file has changed since it was opened: its digest may then be another model's.
    """
    from ..models.files.digest import weights_digest

    assert embedder.file
    weights = weights_digest(embedder.file)
    of_detector = detector_key(choice, detector) if choice and detector else "crops"
    if of_detector is None or file_stamp(embedder.file) != embedder.stamp:
        return None
    return weights, embedder.preprocessing, embedder.precision, flip, of_detector


def detector_key(choice: DetectorChoice, opened: Detector) -> object:
    """As `embedding_key`, for the faces that a detector finds."""
    checksums = detector_checksums(choice)
    return (choice, checksums) if detector_stamp(choice) == opened.stamp else None
