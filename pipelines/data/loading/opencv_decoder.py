"""The torch loader's last stage. The reader has decoded and augmented with OpenCV; this normalises."""

import cv2
import numpy as np
import torch

from ...runtime.hardware.transfer import upload
from .augment import Transform
from .reader import Form, Prepared


class OpenCvDecoder:
    form = Form.PIXELS

    def __init__(self, transform: Transform, device: torch.device) -> None:
        self.device = device
        self._mean, self._std = torch.tensor([transform.mean, transform.std], device=device).float()
        self._table = (
            ((torch.arange(256, device=device)[None, :, None] - self._mean) / self._std).cpu().numpy()
        )
        if (self._table == self._table[..., :1]).all():  # one table for all channels is quicker
            self._table = self._table[..., 0].copy()

    def decode(self, batch: Prepared) -> torch.Tensor:
        """Normalise a batch for a CPU. For a GPU it stays bytes, which are a quarter of the size to copy."""
        assert isinstance(batch.images, np.ndarray)
        if self.device.type == "cuda":
            return torch.from_numpy(batch.images)
        images = torch.empty(batch.images.shape, dtype=torch.float32)  # NumPy would free it under the lock
        rows = -1, *images.shape[2:]
        cv2.LUT(batch.images.reshape(rows), self._table, dst=images.numpy().reshape(rows))
        return images

    def hand_over(self, images: torch.Tensor) -> torch.Tensor:
        """Return the images as a normalised NCHW tensor on the device."""
        if self.device.type == "cuda":
            images = upload(images, self.device).sub(self._mean).div_(self._std)
        return images.permute(0, 3, 1, 2)
