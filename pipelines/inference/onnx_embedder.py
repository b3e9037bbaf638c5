"""Any recognition ONNX file as an Embedder, whatever the type and layout of its input and outputs."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnxruntime

from ..models.files.metadata import PROVENANCE_KEY, VERSION_KEY, earlier_guess, read_settings, refuse_detector
from ..models.files.model_input import resolve_preprocessing
from ..models.files.onnx_repairs import with_spatial_batch_norm
from ..models.files.onnx_scaling import BYTES, guess_scaling
from ..models.files.session import CUDA, open_session
from ..models.preprocessing import Overrides, Preprocessing
from ..runtime.errors import InputError
from ..runtime.hardware.device import AnyDevice
from .embedder import CPU_BATCH, GPU_BATCH, Embedder

log = logging.getLogger(__name__)

REMEDY = "Give a recognition model, which takes square colour crops and gives a vector for each."
TYPES = {"float": "float32", "float16": "float16", "double": "float64", "uint8": "uint8"}
SIDES = 112, 120, 128, 160, 224  # tried in turn on a model with a dynamic input size
EMBEDDING_NAMES = "emb", "feat"


@dataclass(frozen=True)
class OnnxNetwork:
    """A session as a function from any number of NCHW images to [N, dim]."""

    path: Path
    session: onnxruntime.InferenceSession
    dtype: str
    channels_last: bool
    side: int
    batch: int | None
    """The batch size, if the model has a fixed one."""
    output: str = ""

    def feed(self, images: np.ndarray) -> dict[str, np.ndarray]:
        laid_out = images.transpose(0, 2, 3, 1) if self.channels_last else images
        return {self.session.get_inputs()[0].name: np.ascontiguousarray(laid_out, self.dtype)}

    @property
    def trial_shape(self) -> tuple[int, int, int, int]:
        return self.batch or 2, 3, self.side, self.side

    def __call__(self, images: np.ndarray) -> np.ndarray:
        size = self.batch or len(images)
        filled = (
            np.resize(images, (-(-len(images) // size), size, *images.shape[1:])) if self.batch else [images]
        )
        try:
            rows = [
                self.session.run([self.output], self.feed(chunk))[0].reshape(size, -1) for chunk in filled
            ]
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise InputError(f"{self.path}: fails on a batch of {size} ({error}). {REMEDY}") from error
        return np.concatenate(rows, dtype=np.float32)[: len(images)]


def onnx_embedder(
    path: Path, device: AnyDevice, overrides: Overrides | None = None, precision: str = "float32"
) -> Embedder:
    session = open_session(path, device)
    metadata = session.get_modelmeta().custom_metadata_map
    refuse_detector(metadata, path)
    settings = read_settings(metadata, path) if VERSION_KEY in metadata else None
    sides = (settings.side,) if settings else SIDES
    try:
        network, dim = _working_network(path, session, sides)
    except InputError:
        if not (repaired := with_spatial_batch_norm(path)):
            raise
        network, dim = _working_network(path, session := open_session(repaired, device), sides)
    if precision != "float32":
        log.warning("--precision has no effect on %s: an ONNX model computes in the types it has.", path)
    stated = settings.preprocessing if settings else None
    provenance = metadata.get(PROVENANCE_KEY, "")
    guess, overrides = earlier_guess(provenance), overrides or Overrides()
    used = _preprocessing(network, stated, guess, overrides)
    is_assumed = bool(guess or not stated) and not overrides.settles_scaling and network.dtype != "uint8"
    batch = GPU_BATCH if CUDA in session.get_providers() else CPU_BATCH
    return Embedder(
        network, dim, network.side, used.mean, used.std, batch, used.bgr,
        provenance=provenance, stated=stated, is_assumed=is_assumed,
    )  # fmt: skip


def _preprocessing(
    network: OnnxNetwork, stated: Preprocessing | None, guess: str, overrides: Overrides
) -> Preprocessing:
    if network.dtype == "uint8":
        if replace(overrides.applied_to(BYTES), bgr=False) != BYTES:
            raise InputError(f"{network.path}: takes uint8, which cannot be scaled. Drop --mean and --std.")
        return resolve_preprocessing(network.path, BYTES, "its input is uint8", overrides)
    if stated:
        return resolve_preprocessing(network.path, stated, guess, overrides)
    return resolve_preprocessing(
        network.path, *guess_scaling(network.path, network.feed, network.trial_shape), overrides
    )


def _working_network(
    path: Path, session: onnxruntime.InferenceSession, sides: tuple[int, ...]
) -> tuple[OnnxNetwork, int]:
    """Return the first input format with which the model gives embeddings, and their dimension."""
    causes, names = [], [output.name for output in session.get_outputs()]
    for network in _candidates(path, session, sides):
        shape = network.trial_shape
        try:
            outputs = dict(zip(names, session.run(None, network.feed(np.zeros(shape))), strict=True))
        except Exception as error:
            causes.append(f"fails on {network.side}-pixel crops ({error})")
            continue
        if dims := {name: dim for name, value in outputs.items() if (dim := _dim(value, shape[0]))}:
            output = _embedding_output(dims)
            if len(dims) > 1:
                text = "%s has several outputs that could be the embedding (%s). Taking %s."
                log.warning(text, path, ", ".join(f"{name} of {dim}" for name, dim in dims.items()), output)
            if network.side not in session.get_inputs()[0].shape and len(sides) > 1:
                log.warning("%s does not state its input's side. Assuming %d pixels.", path, network.side)
            return replace(network, output=output), dims[output]
        given = ", ".join(f"{name} {list(getattr(value, 'shape', ()))}" for name, value in outputs.items())
        causes.append(f"gives no embedding, only {given}")
    raise InputError(f"{path}: {causes[0]}. {REMEDY}")


def _candidates(
    path: Path, session: onnxruntime.InferenceSession, sides: tuple[int, ...]
) -> Iterator[OnnxNetwork]:
    """Yield the layouts, sides and batch sizes that the declared input allows, the likeliest first."""
    inputs = session.get_inputs()
    if len(inputs) != 1:
        names = ", ".join(entry.name for entry in inputs)
        raise InputError(f"{path}: has {len(inputs)} inputs ({names}), and svface gives one. {REMEDY}")
    kind, declared = inputs[0].type.removeprefix("tensor(").removesuffix(")"), inputs[0].shape
    if kind not in TYPES:
        raise InputError(
            f"{path}: its input is {kind}. Export it with one of {', '.join(TYPES.values())} as its input."
        )
    sizes = [size if isinstance(size, int) and size > 0 else None for size in declared] or [None] * 4
    match sizes:
        case [batch, 3, height, width]:
            layouts = [False]
        case [batch, height, width, 3]:
            layouts = [True]
        case [batch, None, None, None]:
            layouts, height, width = [False, True], None, None
        case [batch, None, int(height), int(width)]:
            layouts = [False]
        case _:
            raise InputError(f"{path}: takes {declared}, which is no batch of three-channel images. {REMEDY}")
    if height and width and height != width:
        raise InputError(
            f"{path}: takes crops {width} wide and {height} high, and svface's are square. {REMEDY}"
        )
    for side in [fixed] if (fixed := height or width) else sides:
        for channels_last in layouts:
            # Many files declare any batch size, and reshape to a batch of one inside.
            for size in [batch] if batch else [None, 1]:
                yield OnnxNetwork(path, session, TYPES[kind], channels_last, side, size)


def _dim(output: object, batch: int) -> int:
    """Return the dimension of the vector that an output holds for each image, or 0."""
    if not isinstance(output, np.ndarray) or output.dtype.kind != "f":
        return 0
    match output.shape:
        case [dim] if batch == 1:
            pass
        case [rows, dim] | [rows, 1, dim] | [rows, dim, 1, 1] | [rows, 1, 1, dim] if rows == batch:
            pass
        case _:
            return 0
    return dim if dim > 1 else 0


def _embedding_output(dims: dict[str, int]) -> str:
    """Pick the embedding. Other outputs are mostly class logits, whose number is seldom a power of two."""
    return max(
        dims,
        key=lambda name: (
            any(word in name.lower() for word in EMBEDDING_NAMES),
            math.log2(dims[name]) % 1 == 0,
        ),
    )
