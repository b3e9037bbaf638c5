"""A torch backbone for inference: uint8 crops go to its device, and are normalised and flipped there."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ..models.preprocessing import Preprocessing, rgb
from ..runtime.hardware.layout import layout_of
from ..runtime.hardware.precision import full_precision, is_emulated
from ..runtime.hardware.transfer import download, upload

log = logging.getLogger(__name__)


class TorchNetwork:
    def __init__(self, backbone: nn.Module, device: torch.device, precision: str) -> None:
        on_gpu = device.type == "cuda"
        if is_emulated(precision, device):
            text = "--precision %s is likely to be slower than float32 on this %s."
            log.warning(text, precision, device.type)
        self.device, self._dtype = device, getattr(torch, precision)
        # Only cuDNN's float32 kernels, which use no tensor cores here, prefer NCHW to channels-last.
        self._layout = layout_of(backbone, channels_last=not (on_gpu and precision == "float32"))
        self._backbone = backbone.to(device, memory_format=self._layout)  # type: ignore[call-overload]

    @torch.inference_mode()
    def forward(self, images: Tensor) -> Tensor:
        autocast = torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32)
        with full_precision(self.device), autocast:
            return self._backbone(images.contiguous(memory_format=self._layout)).float()

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return self.forward(torch.from_numpy(images).to(self.device)).cpu().numpy()

    def start(self, pixels: np.ndarray, preprocessing: Preprocessing, flip: bool) -> Callable[[], np.ndarray]:
        """Queue a batch without synchronising, and return a function that waits for its raw embeddings."""
        scaling = torch.tensor([rgb(preprocessing.mean), rgb(preprocessing.std)], dtype=torch.float32)
        mean, std = upload(scaling, self.device)
        images = upload(torch.from_numpy(pixels), self.device).float().sub(mean).div_(std)
        images = (images.flip(3) if preprocessing.bgr else images).permute(0, 3, 1, 2)
        raw = self.forward(images)
        if flip:
            raw = raw + self.forward(images.flip(3))
        return download(raw)
