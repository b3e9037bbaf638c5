"""A network with its preprocessing: aligned crops in, unit embeddings out."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from ..data.photos.images import resize
from ..models.files.model_input import scaled
from ..models.preprocessing import PerChannel, Preprocessing, rgb
from ..models.settings import ModelSettings
from ..runtime.errors import InputError
from ..runtime.hardware.precision import full_precision, has_bfloat16
from ..runtime.threads import ahead, batched
from .collapse import ParallelCheck

log = logging.getLogger(__name__)

CPU_BATCH, GPU_BATCH = 32, 128
PRECISIONS = "float32", "float16", "bfloat16"

Pending = Callable[[], np.ndarray]
"""Waits for a batch's raw embeddings."""


@dataclass(frozen=True)
class Embedder:
    network: Callable[[np.ndarray], np.ndarray]
    """Scaled float32 NCHW images to raw embeddings."""
    dim: int
    side: int
    mean: PerChannel
    std: PerChannel
    batch: int = CPU_BATCH
    """How many images to give it at a time."""
    bgr: bool = False
    precision: str = "float32"
    _parallel: ParallelCheck = field(default_factory=ParallelCheck, init=False, repr=False, compare=False)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.mean, self.std, self.bgr)

    def __call__(self, images: Sequence[np.ndarray], *, flip: bool = True) -> np.ndarray:
        """Unit embeddings. A row whose raw embedding is zero or not finite holds NaN."""
        return self.unit(self.raw(images, flip=flip))

    def raw(self, images: Iterable[np.ndarray], *, flip: bool = True) -> np.ndarray:
        """The network's output for RGB uint8 crops; with `flip`, plus its output for their mirrors."""
        batches = self.stream(map(self.stacked, batched(images, self.batch)), flip=flip)
        return np.concatenate([np.empty((0, self.dim), np.float32), *batches])

    def unit(self, raw: np.ndarray) -> np.ndarray:
        """Rows of length 1. It warns, once, if the model gives all faces nearly the same."""
        with np.errstate(all="ignore"):
            rows = (raw / np.linalg.norm(raw.astype(np.float64), axis=1, keepdims=True)).astype(np.float32)
        self._parallel.see(rows, self.raw, self.preprocessing)
        return rows

    def stacked(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """A batch for `stream`."""
        return np.stack([resize(image, self.side) for image in images])

    def stream(self, batches: Iterable[np.ndarray], *, flip: bool) -> Iterator[np.ndarray]:
        """Raw embeddings. A GPU has the next batch before the last one's result is awaited.

        The network runs in the caller's thread alone, since cuDNN plans each shape anew in each thread.
        """
        for finish in ahead((self._start(pixels, flip) for pixels in batches), 1):
            yield finish()

    def checked(self, embeddings: np.ndarray, names: Sequence[str]) -> np.ndarray:
        with np.errstate(all="ignore"):
            squares = np.einsum("ij,ij->i", embeddings, embeddings)
        if not (valid := np.isfinite(squares) & (squares > 0)).all():
            cause = (
                "Its values may be too large for float16: use --precision bfloat16 or float32"
                if self.precision == "float16"
                else "Its training diverged or has hardly begun: lower train.lr, or train for longer"
            )
            name = names[int(valid.argmin())]
            raise InputError(f"The model's embedding of {name} is zero or not finite. {cause}.")
        return embeddings

    def _start(self, pixels: np.ndarray, flip: bool) -> Pending:
        images = scaled(pixels, self.preprocessing)
        with np.errstate(all="ignore"):
            raw = self.network(images) + (self.network(images[..., ::-1].copy()) if flip else 0)
        return lambda: raw


class _TorchNetwork:
    def __init__(self, backbone: nn.Module, device: torch.device, precision: str) -> None:
        self.device, self._dtype = device, getattr(torch, precision)
        # Only cuDNN's float32 kernels, which use no tensor cores here, prefer the usual layout.
        usual = device.type == "cuda" and precision == "float32"
        self._layout = torch.contiguous_format if usual else torch.channels_last
        self._backbone = backbone.to(device, memory_format=self._layout)  # type: ignore[call-overload]

    @torch.inference_mode()
    def forward(self, images: Tensor) -> Tensor:
        narrow = torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32)
        with full_precision(self.device), narrow:
            return self._backbone(images.contiguous(memory_format=self._layout)).float()

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return self.forward(torch.from_numpy(images).to(self.device)).cpu().numpy()


@dataclass(frozen=True)
class _TorchEmbedder(Embedder):
    """Bytes go to the device and are scaled and mirrored there. Nothing waits until the result is wanted."""

    network: _TorchNetwork

    def _start(self, pixels: np.ndarray, flip: bool) -> Pending:
        device = self.network.device

        def uploaded(values: Tensor) -> Tensor:
            return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)

        mean, std = uploaded(torch.tensor([rgb(self.mean), rgb(self.std)], dtype=torch.float32))
        images = uploaded(torch.from_numpy(pixels)).float().sub(mean).div_(std)
        images = (images.flip(3) if self.bgr else images).permute(0, 3, 1, 2)
        raw = self.network.forward(images)
        if flip:
            raw = raw + self.network.forward(images.flip(3))
        if device.type != "cuda":
            return raw.cpu().numpy
        result = raw.to("cpu", non_blocking=True)  # into pinned memory
        copied = torch.cuda.current_stream(device).record_event()

        def finish() -> np.ndarray:
            copied.synchronize()
            return result.numpy().copy()  # so that the pinned block can be used again

        return finish


def torch_embedder(
    backbone: nn.Module, settings: ModelSettings, device: torch.device, precision: str = "float32"
) -> Embedder:
    """Takes over a float32 backbone in evaluation mode, and moves it to `device`."""
    on_gpu = device.type == "cuda"
    if precision != "float32" and not (has_bfloat16(device) if precision == "bfloat16" else on_gpu):
        log.warning("--precision %s is likely to be slower than float32 on this %s.", precision, device.type)
    network, batch = _TorchNetwork(backbone, device, precision), GPU_BATCH if on_gpu else CPU_BATCH
    return _TorchEmbedder(
        network, settings.dim, settings.side, settings.mean, settings.std, batch, settings.bgr, precision
    )


def require_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"precision: {precision!r} will not do. Give one of {', '.join(PRECISIONS)}.")
