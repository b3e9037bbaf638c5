"""A network with its preprocessing, which maps aligned crops to L2-normalised embeddings."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..data.photos.given import Photo, named_pixels
from ..data.photos.images import resize
from ..models.files.model_input import scaled
from ..models.preprocessing import PerChannel, Preprocessing
from ..models.settings import ModelSettings
from ..runtime.errors import InputError
from ..runtime.threads import ahead, batched
from .collapse import ALIKE_STRANGERS, ParallelCheck, collapse_message, wrong_guess_message
from .quality import QualityModel

if TYPE_CHECKING:
    import torch
    from torch import nn

    from ..models.files.thresholds import Thresholds
    from .torch_network import TorchNetwork

CPU_BATCH, GPU_BATCH = 32, 128
USUAL_SIDE = 112

Pending = Callable[[], np.ndarray]
"""Waits for a batch's raw embeddings."""


@dataclass(frozen=True)
class Embedder:
    network: Callable[[np.ndarray], np.ndarray]
    """Maps normalised float32 NCHW images to raw embeddings."""
    dim: int
    side: int
    mean: PerChannel
    std: PerChannel
    batch: int = CPU_BATCH
    """The batch size."""
    bgr: bool = False
    precision: str = "float32"
    provenance: str = ""
    """How the model was trained, as JSON, if its file says so."""
    stated: Preprocessing | None = None
    """The preprocessing that its file states, which the user may have overridden."""
    is_assumed: bool = False
    """Whether its scaling is a guess, which neither its file, its thresholds nor the user has settled."""
    file: Path | None = None
    """The file that its weights were read from."""
    stamp: bytes = b""
    """That file's `file_stamp` when it was read."""
    thresholds: Thresholds | InputError | None = None
    """Those that its file had when it was opened, or why they could not be read."""
    _parallel: ParallelCheck = field(default_factory=ParallelCheck, init=False, repr=False, compare=False)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.mean, self.std, self.bgr)

    @property
    def usual_sizes(self) -> set[tuple[int, int]]:
        """The sizes of aligned crops. An image of any other size is unlikely to be one."""
        return {(side, side) for side in (USUAL_SIDE, self.side)}

    @cached_property
    def quality(self) -> QualityModel:
        return QualityModel.probe(partial(self.raw, flip=False), self.side)

    def __call__(self, images: Photo | Sequence[Photo], *, flip: bool = True) -> np.ndarray:
        """L2-normalised embeddings. A row whose raw embedding is zero or not finite holds NaN."""
        return self.unit(self.raw((pixels for _, pixels in named_pixels(images)), flip=flip))

    def raw(self, images: Iterable[np.ndarray], *, flip: bool = True) -> np.ndarray:
        """The network's output for RGB uint8 crops; with `flip`, plus that for the flipped crops."""
        batches = self.stream(map(self.stacked, batched(images, self.batch)), flip=flip)
        return np.concatenate([np.empty((0, self.dim), np.float32), *batches])

    def unit(self, raw: np.ndarray) -> np.ndarray:
        """L2-normalise the rows. Warns once if the model gives all faces nearly the same embedding."""
        with np.errstate(all="ignore"):
            rows = (raw / np.linalg.norm(raw.astype(np.float64), axis=1, keepdims=True)).astype(np.float32)
        self._parallel.see(rows, self.raw, self.preprocessing)
        return rows

    def collapse(self, cosine: float) -> str:
        """Say that all faces get nearly one embedding, or return "". `cosine` is typical of strangers."""
        return collapse_message(self.preprocessing) if self._parallel.confirms(cosine, self.raw) else ""

    def wrong_guess(self, cosine: float) -> str:
        """Say that the mean `cosine` of strangers contradicts an assumed scaling, or return ""."""
        is_wrong = self.is_assumed and cosine > ALIKE_STRANGERS
        return wrong_guess_message(cosine, self.preprocessing) if is_wrong else ""

    def stacked(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Resize and stack crops into a batch for `stream`."""
        return np.stack([resize(image, self.side) for image in images])

    def stream(self, batches: Iterable[np.ndarray], *, flip: bool) -> Iterator[np.ndarray]:
        """Each batch's raw embeddings. On a GPU, the next batch is queued before a result is awaited.

        The network runs only in the caller's thread, since cuDNN plans each shape anew in each thread.
        """
        for finish in ahead((self._start(pixels, flip) for pixels in batches), 1):
            yield finish()

    def checked(self, embeddings: np.ndarray, names: Iterable[str]) -> np.ndarray:
        """Return raw embeddings, or refuse the model and name the first image whose embedding is none."""
        with np.errstate(all="ignore"):
            squares = np.einsum("ij,ij->i", embeddings, embeddings)
        if not (valid := np.isfinite(squares) & (squares > 0)).all():
            cause = (
                "Its values may be too large for float16: use --precision bfloat16 or float32"
                if self.precision == "float16"
                else "Its training diverged or has hardly begun: lower train.lr, or train for longer"
            )
            name = next(itertools.islice(names, int(valid.argmin()), None))
            raise InputError(f"The model's embedding of {name} is zero or not finite. {cause}.")
        return embeddings

    def _start(self, pixels: np.ndarray, flip: bool) -> Pending:
        images = scaled(pixels, self.preprocessing)
        with np.errstate(all="ignore"):
            raw = self.network(images) + (self.network(images[..., ::-1].copy()) if flip else 0)
        return lambda: raw


@dataclass(frozen=True)
class _TorchEmbedder(Embedder):
    network: TorchNetwork

    def _start(self, pixels: np.ndarray, flip: bool) -> Pending:
        return self.network.start(pixels, self.preprocessing, flip)


def torch_embedder(
    backbone: nn.Module, settings: ModelSettings, device: torch.device, precision: str = "float32"
) -> Embedder:
    """Return an `Embedder` that takes over a float32 backbone in evaluation mode, moved to `device`."""
    from .torch_network import TorchNetwork

    network = TorchNetwork(backbone, device, precision)
    batch = GPU_BATCH if device.type == "cuda" else CPU_BATCH
    return _TorchEmbedder(
        network, settings.dim, settings.side, settings.mean, settings.std, batch, settings.bgr, precision
    )
