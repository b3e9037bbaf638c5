"""A network with its preprocessing: aligned crops in, unit embeddings out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from ..backbones.preprocessing import PerChannel, Preprocessing
from ..backbones.settings import ModelSettings
from ..data.images import resize
from ..export.model_input import scaled
from ..runtime.precision import full_precision


@dataclass(frozen=True)
class Embedder:
    network: Callable[[np.ndarray], np.ndarray]
    """Scaled float32 NCHW images to raw embeddings."""
    dim: int
    side: int
    mean: PerChannel
    std: PerChannel
    batch: int = 32
    """How many images to give it at a time."""
    bgr: bool = False

    def raw(self, images: Sequence[np.ndarray], *, flip: bool = True) -> np.ndarray:
        """The network's output for RGB uint8 crops; with `flip`, plus its output for their mirrors."""
        pixels = np.stack([resize(image, self.side) for image in images])
        inputs = scaled(pixels, Preprocessing(self.mean, self.std, self.bgr))
        embeddings = self.network(inputs)
        return embeddings + self.network(inputs[..., ::-1].copy()) if flip else embeddings

    def __call__(self, images: Sequence[np.ndarray], *, flip: bool = True) -> np.ndarray:
        """Unit embeddings. A row whose raw embedding is zero or not finite holds NaN."""
        with np.errstate(all="ignore"):
            raw = self.raw(images, flip=flip).astype(np.float64)
            return (raw / np.linalg.norm(raw, axis=1, keepdims=True)).astype(np.float32)


def torch_embedder(backbone: nn.Module, settings: ModelSettings, device: torch.device) -> Embedder:
    """Takes over a float32 backbone in evaluation mode, and moves it to `device`."""
    backbone.to(device)

    def network(images: np.ndarray) -> np.ndarray:
        with torch.inference_mode(), full_precision(device):
            return backbone(torch.from_numpy(images).to(device)).cpu().numpy()

    batch = 128 if device.type == "cuda" else 32
    return Embedder(network, settings.dim, settings.side, settings.mean, settings.std, batch, settings.bgr)
