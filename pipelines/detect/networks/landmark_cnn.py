"""The six-layer CNN that follows FaceBoxes: five landmarks from the square around a box."""

from torch import Tensor, nn

from ...models.backbones.layers import unit

SIDE = 48
CONTEXT = 1.25
"""The square's side, over the box's longer side."""


class LandmarkCnn(nn.Sequential):
    """A small network that finds the landmarks of a square crop, as [images, 5, 2] in its pixels."""

    def __init__(self) -> None:
        super().__init__(
            unit(3, 24, 5, 2),
            unit(24, 48, stride=2),
            unit(48, 64),
            unit(64, 64, stride=2),
            nn.Flatten(),
            nn.Linear(64 * (SIDE // 8) ** 2, 128),
            nn.ReLU(inplace=True),
            nn.Linear(128, 10),
        )

    def forward(self, input: Tensor) -> Tensor:
        return (SIDE / 2 + SIDE / 8 * super().forward(input).float()).unflatten(1, (5, 2))
