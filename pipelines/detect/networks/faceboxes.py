"""FaceBoxes (Zhang et al. 2017), the detector of the SV-X-Softmax paper. It finds no landmarks."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...models.backbones.layers import unit
from .layers import LARGEST_LOG_SIZE, by_anchor, cell_corners, corners

# For each stride: the side of its square anchors, and their centres along a cell.
ANCHORS: dict[int, dict[int, tuple[float, ...]]] = {
    32: {32: (0, 0.25, 0.5, 0.75), 64: (0, 0.5), 128: (0.5,)},
    64: {256: (0.5,)},
    128: {512: (0.5,)},
}
CENTRE_UNIT, SIZE_UNIT = 0.1, 0.2


class CReLU(nn.Module):
    def __init__(self, inputs: int, filters: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.filters = unit(inputs, filters, kernel, stride, relu=False)

    def forward(self, features: Tensor) -> Tensor:
        features = self.filters(features)
        return functional.relu(torch.cat([features, -features], 1), inplace=True)


class Inception(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            [
                unit(128, 32, 1),
                nn.Sequential(nn.AvgPool2d(3, 1, 1), unit(128, 32, 1)),
                nn.Sequential(unit(128, 24, 1), unit(24, 32)),
                nn.Sequential(unit(128, 24, 1), unit(24, 32), unit(32, 32)),
            ]
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([branch(features) for branch in self.branches], 1)


class FaceBoxes(nn.Module):
    """The FaceBoxes detector. Each anchor gives four offsets, then the logits of background and face."""

    def __init__(self) -> None:
        super().__init__()
        digest = CReLU(3, 24, 7, 4), nn.MaxPool2d(3, 2, 1), CReLU(48, 64, 5, 2), nn.MaxPool2d(3, 2, 1)
        self.stages = nn.ModuleList(
            [
                nn.Sequential(*digest, Inception(), Inception(), Inception()),
                nn.Sequential(unit(128, 128, 1), unit(128, 256, stride=2)),
                nn.Sequential(unit(256, 128, 1), unit(128, 256, stride=2)),
            ]
        )
        self.heads = nn.ModuleList(  # the paper's two heads per feature map, side by side
            nn.Conv2d(width, 6 * len(_in_cell(stride)), 3, padding=1)
            for width, stride in zip((128, 256, 256), ANCHORS, strict=True)
        )

    def forward(self, features: Tensor) -> Tensor:
        outputs = []
        for stage, head in zip(self.stages, self.heads, strict=True):
            features = stage(features)
            outputs.append(by_anchor(head(features), 6))
        return torch.cat(outputs, 1).float()

    def propose(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the score and box of every anchor of every image, in the input's pixels."""
        outputs = self(images)
        boxes = decode(outputs[..., :4], *anchors(images.shape[2], images.shape[3], images.device))
        return outputs[..., 4:].softmax(-1)[..., 1], boxes


def anchors(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the anchors' centres [anchors, 2] and sides [anchors, 1]."""
    rows = []
    for stride in ANCHORS:
        cells = functional.pad(cell_corners(height, width, stride, device), (0, 1))
        in_cell = torch.tensor(_in_cell(stride)).to(device, non_blocking=True)
        rows.append((cells[:, None] + in_cell).flatten(0, 1))
    joined = torch.cat(rows)
    return joined[:, :2], joined[:, 2:]


def decode(offsets: Tensor, centres: Tensor, sides: Tensor) -> Tensor:
    sizes = sides * (SIZE_UNIT * offsets[..., 2:]).clamp(max=LARGEST_LOG_SIZE).exp()
    return corners(centres + CENTRE_UNIT * sides * offsets[..., :2], sizes)


def _in_cell(stride: int) -> list[tuple[float, float, float]]:
    return [(x * stride, y * stride, side) for side, at in ANCHORS[stride].items() for y in at for x in at]
