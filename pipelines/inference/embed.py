"""Embeddings of photos and of aligned crops, from any kind of model file."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..data.crops import Crop, check_crops
from ..data.formats.sources import holds_records
from ..data.named_images import NamedImages, named_images
from ..detect.choice import DetectorChoice
from ..detect.detector import Detector
from ..detect.opening import open_detector
from ..models.files.session import is_onnx
from ..models.preprocessing import Numbers, Overrides
from ..runtime.errors import InputError
from ..runtime.files import atomic
from ..runtime.hardware.device import Device, choose_device
from ..runtime.hub import local_model
from ..runtime.libraries import is_installed, require_torch
from ..runtime.progress import progress
from ..runtime.threads import in_order
from .embedder import Embedder, require_precision, torch_embedder
from .extraction import READERS, extract, warn_of_doubtful, warn_of_sizes
from .onnx_embedder import onnx_embedder

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Embedded:
    path: Path
    images: int
    dim: int
    skipped: list[str] = field(default_factory=list)
    """Each photo or record that gave no face, with the cause."""
    left_out: list[str] = field(default_factory=list)
    """The files that are not images, counted by kind."""
    turned: int = 0
    """Photos that lay on their side or upside down."""
    doubtful: list[str] = field(default_factory=list)
    """Photos that were embedded as they are, but may not be upright."""
    preprocessing: str = ""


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
        bgr: the model takes BGR. By default, these three come from its metadata or its graph.
        precision: float32, float16 or bfloat16.
    """
    path, overrides = local_model(model), Overrides.parse(mean, std, bgr)
    device = choose_device(device)
    require_precision(precision)
    if is_onnx(path):
        return onnx_embedder(path, device, overrides, precision)
    if not is_installed("torch") and not os.path.exists(path):  # noqa: PTH110 (Path's can raise)
        raise InputError(f"{path}: no such file. Give an .onnx model.")
    require_torch(str(path), "Or give an .onnx file, which every finished run has.")
    import torch

    from ..models.files.weights import read_model

    stored = read_model(path)
    stated, stored = stored.settings.preprocessing, stored.settled(overrides)
    embedder = torch_embedder(stored.network(), stored.settings, torch.device(str(device)), precision)
    return replace(embedder, provenance=stored.provenance, stated=stated)


def embed_folder(model: Path | Embedder, images: Path, out: Path, *, flip: bool = True) -> Embedded:
    """Write the arrays `paths` and normalised `embeddings` for every crop of a folder or a data set."""
    _require_npz(out)
    listed = named_images(images, crops=True)
    return _write(_opened(model), listed, None, out, flip)


def embed_photos(
    model: Path | Embedder,
    images: Path,
    out: Path,
    *,
    flip: bool = True,
    detector: DetectorChoice | None = None,
) -> Embedded:
    """As `embed_folder`, for the main face of every photo that has one."""
    _require_npz(out)
    if (listed := named_images(images)).are_crops:
        log.info("%s holds aligned crops, so no detector runs.", images)
        return _write(_opened(model), listed, None, out, flip)
    return _write(_opened(model), listed, open_detector(detector, landmarks=True), out, flip)


def _write(
    embedder: Embedder, listed: NamedImages, detector: Detector | None, out: Path, flip: bool
) -> Embedded:
    # The file is opened first: a bad `out` must fail early.
    with atomic(out) as draft, draft.open("wb") as file:
        if not detector and not holds_records(listed.path):  # a user can remove a corrupt file, not a record
            files = [Crop(image.name, listed.path / image.name) for image in listed]
            check_crops(files, listed.path, "Remove or replace them.")
        with progress("Embedding", len(listed)) as advance:
            found = extract(embedder, listed, len(listed), detector, flip=flip, advance=advance)
        warn_of_sizes(found.unusual, len(listed))
        skipped = [f"{listed.path / name}: {skip}" for name, skip in found.skipped.values()]
        if not found.names:
            remedy = (
                "If they are aligned crops, add --aligned." if detector else "Run `svface inspect` on it."
            )
            raise InputError(
                f"{listed.path}: none of its {len(listed):,} photos gave a face ({skipped[0]}). {remedy}"
            )
        np.savez(file, paths=np.array(found.names), embeddings=found.embeddings)
    warn_of_doubtful(found.doubtful)
    return Embedded(
        out, len(found.names), embedder.dim, skipped, list(listed.left_out), found.turned, found.doubtful,
        str(embedder.preprocessing),
    )  # fmt: skip


def embed_crops(embedder: Embedder, crops: Sequence[Crop], *, flip: bool, show: bool = True) -> np.ndarray:
    """L2-normalised embeddings, with few batches in memory at a time. `show` allows progress and notices."""
    with progress("Embedding", len(crops), show=show) as advance:
        raw, unusual = raw_embeddings(embedder, crops, flip=flip, advance=advance)
    if show:
        warn_of_sizes(int(unusual.sum()), len(crops))
    return normalise(raw)


def normalise(raw: np.ndarray) -> np.ndarray:
    """L2-normalise the rows in place, since there may be gigabytes of them."""
    raw /= np.sqrt(np.einsum("ij,ij->i", raw, raw))[:, None]
    return raw


def raw_embeddings(
    embedder: Embedder, crops: Sequence[Crop], *, flip: bool, advance: Callable[[int], None] = lambda _: None
) -> tuple[np.ndarray, np.ndarray]:
    """The raw embeddings, and whether each crop has an unusual size. Threads prefetch the crops."""
    raw, unusual = np.empty((len(crops), embedder.dim), np.float32), np.zeros(len(crops), bool)
    usual = embedder.usual_sizes
    batches = [slice(start, start + embedder.batch) for start in range(0, len(crops), embedder.batch)]

    def read(rows: slice) -> np.ndarray:
        images = [crop.read(embedder.side) for crop in crops[rows]]
        unusual[rows] = [image.shape[:2] not in usual for image in images]
        return embedder.stacked(images)

    results = embedder.stream(in_order(read, batches, READERS), flip=flip)
    for rows, embeddings in zip(batches, results, strict=True):
        raw[rows] = embedder.checked(embeddings, [crop.name for crop in crops[rows]])
        advance(len(embeddings))
    return raw, unusual


def _opened(model: Path | Embedder) -> Embedder:
    return model if isinstance(model, Embedder) else open_embedder(model)


def _require_npz(out: Path) -> None:
    if out.suffix.lower() != ".npz":
        raise InputError(f"{out}: embeddings are written as a NumPy archive. End the name in .npz.")
