"""The torch loader's decoder: OpenCV on the CPU."""

import cv2
import numpy as np
import torch

from .augment import GREY, Draws, Look
from .images import decode_image, resize


class OpenCvDecoder:
    def __init__(self, look: Look, device: torch.device, threads: int) -> None:
        self.look, self.device = look, device
        self.batches_at_once = threads
        self._mean, self._std = (
            torch.tensor([look.mean, look.std], device=device).repeat(1, look.side).view(2, -1, 3)
        )

    def decode(self, files: list[bytes], sizes: set[tuple[int, int]], draws: Draws) -> torch.Tensor:
        """Run in a worker thread. Raises `BrokenImage` if a file does not decode."""
        augment, side = self.look.augment, self.look.side
        images = np.empty((len(files), side, side, 3), np.uint8)
        for row, file in enumerate(files):
            image = resize(decode_image(file), side, draws.window[row] if augment.crop < 1 else None)
            if augment.changes_colour:
                image = cv2.transform(image, draws.colour[row])
            if augment.erase:
                top, left, height, width = map(int, draws.erased[row])
                image[top : top + height, left : left + width] = GREY
            images[row] = cv2.flip(image, 1) if draws.flip[row] else image
        return torch.from_numpy(images)

    def hand_over(self, images: torch.Tensor) -> torch.Tensor:
        """Run in the training thread. Bytes cross to a GPU, a quarter of the size of floats."""
        if self.device.type == "cuda":
            images = images.pin_memory().to(self.device, non_blocking=True)
        images = images.float().sub_(self._mean).div_(self._std)
        return (images.flip(3) if self.look.bgr else images).permute(0, 3, 1, 2)
