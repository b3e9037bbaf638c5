"""Embeddings of photos and of aligned crops, from any kind of model file."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ..align.cropping import Skip, crop_subjects
from ..data.images import find_images, find_photos
from ..detect.choice import DetectorChoice
from ..detect.opening import open_detector
from ..detect.stream import in_batches, working_threads
from ..evaluate.crops import Crop, check_crops
from ..export.session import is_onnx
from ..export.weights import load_model
from ..runtime.errors import InputError
from ..runtime.files import atomic
from ..runtime.job import default_device
from ..runtime.progress import progress
from ..runtime.threads import batched, in_order
from .embedder import Embedder, torch_embedder
from .onnx_embedder import onnx_embedder

log = logging.getLogger(__name__)

USUAL_SIDE, READERS = 112, 4


@dataclass(frozen=True)
class Embedded:
    path: Path
    images: int
    dim: int
    skipped: list[str] = field(default_factory=list)
    """Each photo that gave no face, with the cause."""


def open_embedder(model: Path, device: torch.device | str | None = None) -> Embedder:
    """`model` is a run folder, or a .safetensors, .pt or .onnx file. The default device is a GPU, if any."""
    device = default_device() if device is None else torch.device(device)
    if is_onnx(model):
        return onnx_embedder(model, device)
    return torch_embedder(*load_model(model), device)


def embed_folder(model: Path, images: Path, out: Path, *, flip: bool = True) -> Embedded:
    """Write the arrays `paths`, relative to `images`, and unit `embeddings` for every crop below it."""
    _require_npz(out)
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


def embed_photos(
    model: Path, images: Path, out: Path, *, flip: bool = True, detector: DetectorChoice | None = None
) -> Embedded:
    """As `embed_folder`, for the subject of every photo that has one."""
    _require_npz(out)
    paths, embedder = find_photos(images), open_embedder(model)
    cropper = partial(crop_subjects, open_detector(detector, landmarks=True), side=embedder.side, min_face=0)
    names, skipped, embeddings = list[str](), [], []
    with atomic(out) as draft, draft.open("wb") as file, progress("Embedding", len(paths)) as advance:
        crops = in_batches(cropper, paths, working_threads(default_device()))
        for batch in batched(zip(paths, crops, strict=True), embedder.batch):
            skipped += [
                f"{path}: {crop.reason}: {crop.detail}" for path, crop in batch if isinstance(crop, Skip)
            ]
            if found := {
                os.path.relpath(path, images): crop for path, crop in batch if not isinstance(crop, Skip)
            }:
                embeddings.append(checked(embedder(list(found.values()), flip=flip), list(found)))
                names += found
            advance(len(batch))
        if not names:
            raise InputError(
                f"{images}: none of its {len(paths):,} photos gave a face ({skipped[0]}). "
                "If they are aligned crops, add --aligned."
            )
        np.savez(file, paths=np.array(names), embeddings=np.concatenate(embeddings))
    return Embedded(out, len(names), embedder.dim, skipped)


def embed_crops(embedder: Embedder, crops: Sequence[Crop], *, flip: bool, show: bool = True) -> np.ndarray:
    """Unit embeddings, with few batches of pixels in memory at a time. `show` allows progress and notices."""
    with progress("Embedding", len(crops), show=show) as advance:
        raw, unusual = raw_embeddings(embedder, crops, flip=flip, advance=advance)
    if show:
        warn_of_sizes(unusual, len(crops))
    return normalise(raw)


def normalise(raw: np.ndarray) -> np.ndarray:
    """In place, since there may be gigabytes."""
    raw /= np.sqrt(np.einsum("ij,ij->i", raw, raw))[:, None]
    return raw


def raw_embeddings(
    embedder: Embedder, crops: Sequence[Crop], *, flip: bool, advance: Callable[[int], None] = lambda _: None
) -> tuple[np.ndarray, int]:
    """And how many of the crops have an unusual size. Threads read ahead of the network."""
    raw, unusual = np.empty((len(crops), embedder.dim), np.float32), 0
    usual = usual_sizes(embedder)
    batches = [slice(start, start + embedder.batch) for start in range(0, len(crops), embedder.batch)]
    read = in_order(lambda rows: [crop.read(embedder.side) for crop in crops[rows]], batches, READERS)
    for rows, images in zip(batches, read, strict=True):
        unusual += sum(image.shape[:2] not in usual for image in images)
        with np.errstate(all="ignore"):
            raw[rows] = checked(embedder.raw(images, flip=flip), [crop.name for crop in crops[rows]])
        advance(len(images))
    return raw, unusual


def usual_sizes(embedder: Embedder) -> set[tuple[int, int]]:
    return {(side, side) for side in (USUAL_SIDE, embedder.side)}


def warn_of_sizes(unusual: int, total: int) -> None:
    if unusual:
        text = "%d of %d images have an unusual size and were resized. They should be aligned face crops."
        log.warning(text, unusual, total)


def checked(embeddings: np.ndarray, names: Sequence[str]) -> np.ndarray:
    squares = np.einsum("ij,ij->i", embeddings, embeddings)
    if not (sound := np.isfinite(squares) & (squares > 0)).all():
        raise InputError(
            f"The model's embedding of {names[int(sound.argmin())]} is zero or not "
            "finite. Its training diverged or has hardly begun: lower train.lr, or train for longer."
        )
    return embeddings


def _require_npz(out: Path) -> None:
    if out.suffix.lower() != ".npz":
        raise InputError(f"{out}: embeddings are written as a NumPy archive. End the name in .npz.")
