"""Embeddings of photos and of aligned crops, from any kind of model file."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..data.crops import Crop, check_crops
from ..data.formats.sources import holds_records
from ..data.named_images import NamedImage, NamedImages, named_images
from ..data.photos.images import CorruptImage
from ..detect.choice import DetectorChoice
from ..detect.opening import open_detector
from ..detect.stream import in_batches, read_photo, working_threads
from ..models.files.session import is_onnx
from ..models.preprocessing import Numbers, Overrides
from ..runtime.errors import InputError
from ..runtime.files import atomic
from ..runtime.hardware.device import Device, choose_device
from ..runtime.hub import local_model
from ..runtime.libraries import is_installed, require_torch
from ..runtime.progress import progress
from ..runtime.threads import batched, in_order
from .cropping import UNREADABLE, Skip, crop_files
from .embedder import Embedder, require_precision, torch_embedder
from .onnx_embedder import onnx_embedder

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

USUAL_SIDE, READERS = 112, 4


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

    stored = read_model(path).settled(overrides)
    embedder = torch_embedder(stored.network(), stored.settings, torch.device(str(device)), precision)
    return replace(embedder, provenance=stored.provenance)


def embed_folder(model: Path | Embedder, images: Path, out: Path, *, flip: bool = True) -> Embedded:
    """Write the arrays `paths` and normalised `embeddings` for every crop of a folder or a data set."""
    _require_npz(out)
    return _embed_aligned(model, named_images(images, crops=True), out, flip)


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
        return _embed_aligned(model, listed, out, flip)
    embedder, finder = _opened(model), open_detector(detector, landmarks=True)
    turned, doubtful = 0, list[str]()

    def crops() -> Iterator[np.ndarray | Skip]:
        nonlocal turned
        files, threads = (image.read for image in listed), working_threads(choose_device())
        portraits = in_batches(lambda batch: crop_files(finder, batch, embedder.side), files, threads)
        for image, found in zip(listed, portraits, strict=True):
            if not isinstance(found, Skip):
                turned += found.face.turn != 0
                doubtful.extend([image.name] * found.face.doubtful)
            yield found if isinstance(found, Skip) else found.crop

    embedded = _write(embedder, listed, crops(), out, flip, "If they are aligned crops, add --aligned.")
    if doubtful:
        examples = ", ".join(doubtful[:3]) + ", ..." * (len(doubtful) > 3)
        log.warning("%d photo(s) may not be upright, and were taken as they are: %s", len(doubtful), examples)
    return replace(embedded, turned=turned, doubtful=doubtful)


def _embed_aligned(model: Path | Embedder, listed: NamedImages, out: Path, flip: bool) -> Embedded:
    embedder = _opened(model)

    def crops() -> Iterator[np.ndarray | Skip]:
        if not holds_records(listed.path):  # a user can remove a corrupt file, but not a record
            files = [Crop(image.name, listed.path / image.name) for image in listed]
            check_crops(files, listed.path, "Remove or replace them.")
        usual, unusual = usual_sizes(embedder), 0
        for crop in in_batches(_decoded, listed, READERS):
            unusual += not isinstance(crop, Skip) and crop.shape[:2] not in usual
            yield crop
        warn_of_sizes(unusual, len(listed))

    return _write(embedder, listed, crops(), out, flip, "Run `svface inspect` on it.")


def _decoded(images: list[NamedImage]) -> Iterator[np.ndarray | Skip]:
    for found in (read_photo(image.read) for image in images):
        yield Skip(UNREADABLE, str(found)) if isinstance(found, CorruptImage) else found


def _write(
    embedder: Embedder,
    listed: NamedImages,
    crops: Iterable[np.ndarray | Skip],
    out: Path,
    flip: bool,
    remedy: str,
) -> Embedded:
    names, skipped = list[str](), list[str]()
    rows, done = np.empty((len(listed), embedder.dim), np.float32), 0

    def found(advance: Callable[[int], None]) -> Iterator[np.ndarray]:
        for image, crop in zip(listed, crops, strict=True):
            advance(1)
            if isinstance(crop, Skip):
                skipped.append(f"{listed.path / image.name}: {crop.reason}: {crop.detail}")
            else:
                names.append(image.name)
                yield crop

    # The file is opened first: a bad `out` must fail early.
    with atomic(out) as draft, draft.open("wb") as file, progress("Embedding", len(listed)) as advance:
        # Batches are formed after the skips, so that a GPU sees one shape.
        batches = map(embedder.stacked, batched(found(advance), embedder.batch))
        for raw in embedder.stream(batches, flip=flip):
            own = slice(done, done + len(raw))
            rows[own], done = embedder.unit(embedder.checked(raw, names[own])), own.stop
        if not names:
            raise InputError(
                f"{listed.path}: none of its {len(listed):,} photos gave a face ({skipped[0]}). {remedy}"
            )
        np.savez(file, paths=np.array(names), embeddings=rows[:done])
    left_out, preprocessing = list(listed.left_out), str(embedder.preprocessing)
    return Embedded(out, done, embedder.dim, skipped, left_out, preprocessing=preprocessing)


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
    usual = usual_sizes(embedder)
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


def usual_sizes(embedder: Embedder) -> set[tuple[int, int]]:
    return {(side, side) for side in (USUAL_SIDE, embedder.side)}


def warn_of_sizes(unusual: int, total: int) -> None:
    if unusual:
        text = "%d of %d images have an unusual size and were resized. They should be aligned face crops."
        log.warning(text, unusual, total)


def _opened(model: Path | Embedder) -> Embedder:
    return model if isinstance(model, Embedder) else open_embedder(model)


def _require_npz(out: Path) -> None:
    if out.suffix.lower() != ".npz":
        raise InputError(f"{out}: embeddings are written as a NumPy archive. End the name in .npz.")
