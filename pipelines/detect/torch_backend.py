"""Running svface's own detectors with torch."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..data.photos.images import warped
from .faces import Faces
from .networks import landmark_cnn
from .networks.architecture import SURE_SCORE
from .networks.compact import Compact
from .networks.faceboxes import FaceBoxes
from .networks.landmark_cnn import LandmarkCnn
from .networks.layers import network_input

Forward = Callable[[Tensor], Sequence[Tensor]]


class TorchProposer:
    fixed_size: tuple[int, int] | None = None

    def __init__(
        self, network: Compact | FaceBoxes, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        self._network, self._dtype = network.to(device), dtype
        self._device = next(network.parameters()).device  # with its index, which holds in any thread
        self.has_landmarks = isinstance(network, Compact)
        self.most_overlap = 0.4 if isinstance(network, Compact) else 0.3
        self.sure_score = SURE_SCORE if isinstance(network, Compact) else 1.0

    def __call__(self, images: np.ndarray, min_score: float) -> list[Faces]:
        # Every anchor comes back: filtering them on the GPU would need a host synchronisation.
        scores, boxes, *landmarks = _run(self._network.propose, images, self._device, self._dtype)
        points = landmarks[0] if landmarks else np.broadcast_to(np.float32("nan"), (*scores.shape, 5, 2))
        return [faces.rows(faces.scores >= min_score) for faces in map(Faces, boxes, scores, points)]


def find_landmarks(network: LandmarkCnn, photo: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Run the landmark CNN on each box, in float32: half precision would round its pixel coordinates."""
    spans = landmark_cnn.CONTEXT * (boxes[:, 2:] - boxes[:, :2]).max(1, keepdims=True).clip(min=1)
    origins, scales = (boxes[:, :2] + boxes[:, 2:] - spans) / 2, landmark_cnn.SIDE / spans
    squares = [
        warped(photo, scale * np.column_stack([np.eye(2), -origin]), landmark_cnn.SIDE)
        for origin, scale in zip(origins, scales, strict=True)
    ]
    device = next(network.parameters()).device
    (points,) = _run(lambda images: [network(images)], np.stack(squares), device, torch.float32)
    return origins[:, None] + points / scales[:, None]


def _run(forward: Forward, images: np.ndarray, device: torch.device, dtype: torch.dtype) -> list[np.ndarray]:
    """Run a network on a batch, and return its outputs.

    On a GPU the caller waits for its own batch alone, while other threads' batches queue up behind it.
    """
    pixels = torch.from_numpy(images)
    if device.type != "cuda":
        return [output.numpy() for output in _launch(forward, pixels, device, dtype)]
    with torch.cuda.device(device):
        pixels, stream = pixels.pin_memory(), torch.cuda.current_stream()

    def queue() -> tuple[list[Tensor], torch.cuda.Event]:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            outputs, done = _launch(forward, pixels, device, dtype), torch.cuda.Event(blocking=True)
            done.record()
        return outputs, done

    outputs, done = _launching_thread(device).submit(queue).result()
    done.synchronize()
    return [output.numpy() for output in outputs]


@torch.inference_mode()
def _launch(forward: Forward, pixels: Tensor, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        outputs = forward(network_input(pixels.to(device, non_blocking=True)))
    return [output.to("cpu", non_blocking=True) for output in outputs]


@cache
def _launching_thread(device: torch.device) -> ThreadPoolExecutor:
    """Return the one thread that launches a GPU's kernels.

    cuDNN keeps its plans for each thread, so a pool would plan every shape once in each of its threads.
    """
    return ThreadPoolExecutor(1, f"svface-{device}")
