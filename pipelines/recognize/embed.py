"""Embeddings of aligned crops, from any kind of model file."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ..data.images import find_images
from ..evaluate.crops import Crop, check_crops
from ..export.weights import load_model
from ..runtime.errors import InputError
from ..runtime.files import atomic
from ..runtime.job import default_device
from ..runtime.progress import progress
from .embedder import Embedder, torch_embedder
from .onnx_embedder import onnx_embedder

log = logging.getLogger(__name__)

USUAL_SIDE = 112


@dataclass(frozen=True)
class Embedded:
    path: Path
    images: int
    dim: int


def open_embedder(model: Path, device: torch.device | str | None = None) -> Embedder:
    """`model` is a run folder, a .safetensors file or an .onnx file. The default device is a GPU, if any."""
    device = default_device() if device is None else torch.device(device)
    if model.suffix.lower() == ".onnx" and os.path.isfile(model):  # noqa: PTH113 (Path's can raise)
        return onnx_embedder(model, device)
    return torch_embedder(*load_model(model), device)


def embed_folder(model: Path, images: Path, out: Path, *, flip: bool = True) -> Embedded:
    """Write the arrays `paths`, relative to `images`, and unit `embeddings` for every crop below it."""
    if out.suffix.lower() != ".npz":
        raise InputError(f"{out}: embeddings are written as a NumPy archive. End the name in .npz.")
    paths = find_images(images) if os.path.isdir(images) else []  # noqa: PTH112
    if not paths:
        raise InputError(f"{images}: is not a folder with images. Give a folder of aligned face crops.")
    embedder = open_embedder(model)
    crops = [Crop(os.path.relpath(path, images), path) for path in paths]
    with atomic(out) as draft, draft.open("wb") as file:  # opened first: a bad `out` must fail early
        check_crops(crops, images, "Remove or replace them.")
        embeddings = embed_crops(embedder, crops, flip=flip)
        np.savez(file, paths=np.array([crop.name for crop in crops]), embeddings=embeddings)
    return Embedded(out, len(crops), embedder.dim)


def embed_crops(embedder: Embedder, crops: Sequence[Crop], *, flip: bool, show: bool = True) -> np.ndarray:
    """Unit embeddings, with one batch of pixels in memory at a time. `show` allows progress and notices."""
    embeddings = np.empty((len(crops), embedder.dim), np.float32)
    usual_sizes = {(side, side) for side in (USUAL_SIDE, embedder.side)}
    unusual = 0
    with progress("Embedding", len(crops), show=show) as advance:
        for start in range(0, len(crops), embedder.batch):
            rows = slice(start, start + embedder.batch)
            images = [crop.read() for crop in crops[rows]]
            unusual += sum(image.shape[:2] not in usual_sizes for image in images)
            embeddings[rows] = embedder(images, flip=flip)
            finite = np.isfinite(embeddings[rows]).all(axis=1)
            if not finite.all():
                raise InputError(
                    f"The model's embedding of {crops[start + int(finite.argmin())].name} is zero or not "
                    "finite. Its training diverged or has hardly begun: lower train.lr, or train for longer."
                )
            advance(len(images))
    if unusual and show:
        log.warning(
            "%d of %d images have an unusual size and were resized. They should be aligned face crops.",
            unusual,
            len(crops),
        )
    return embeddings
