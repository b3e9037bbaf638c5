"""svface's own networks, run by torch."""

from dataclasses import dataclass

import numpy as np
import torch

from ..data.images import warped
from . import landmark_cnn
from .compact import Compact
from .faceboxes import FaceBoxes
from .faces import Faces
from .landmark_cnn import LandmarkCnn
from .layers import network_input


class TorchProposer:
    fixed_size: tuple[int, int] | None = None

    def __init__(self, network: Compact | FaceBoxes, device: torch.device) -> None:
        self._network, self._device = network.to(device), device
        self.has_landmarks = isinstance(network, Compact)
        self.most_overlap = 0.4 if isinstance(network, Compact) else 0.3

    @torch.inference_mode()
    def __call__(self, images: np.ndarray, min_score: float) -> list[Faces]:
        pixels = torch.from_numpy(images).to(self._device)
        scores, boxes, landmarks = self._network.propose(network_input(pixels))
        image, anchor = (scores >= min_score).nonzero().T
        points = torch.full((len(image), 5, 2), torch.nan) if landmarks is None else landmarks[image, anchor]
        faces = Faces(*(part.cpu().numpy() for part in (boxes[image, anchor], scores[image, anchor], points)))
        owners = image.cpu().numpy()
        return [faces.rows(owners == index) for index in range(len(images))]


@dataclass(frozen=True)
class TorchLandmarker:
    network: LandmarkCnn
    device: torch.device

    @torch.inference_mode()
    def __call__(self, photo: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        spans = landmark_cnn.CONTEXT * (boxes[:, 2:] - boxes[:, :2]).max(1, keepdims=True).clip(min=1)
        origins, scales = (boxes[:, :2] + boxes[:, 2:] - spans) / 2, landmark_cnn.SIDE / spans
        squares = [
            warped(photo, scale * np.column_stack([np.eye(2), -origin]), landmark_cnn.SIDE)
            for origin, scale in zip(origins, scales, strict=True)
        ]
        points = self.network(network_input(torch.from_numpy(np.stack(squares)).to(self.device)))
        return origins[:, None] + points.cpu().numpy() / scales[:, None]
