"""Networks that train on a CPU. Each downsamples the image in its first layer, where most work would be."""

from torch import Tensor, nn

from .output_map import flatten


class WithShortcut(nn.Sequential):
    """Layers whose output is added to their input."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


def medium(dim: int, side: int, dropout: float) -> nn.Module:
    """Build a wider `small` with shortcuts, which learns more in the same time.

    Its last map is narrowed, because Muon's cost grows quickly with the output layer's size.
    """
    last_side = (side // 4 + 3) // 4
    return nn.Sequential(
        *_stem(24),
        *_convolution(24, 48, stride=2),
        nn.ReLU(inplace=True),
        WithShortcut(*_convolution(48, 48), nn.ReLU(inplace=True)),
        *_convolution(48, 96, stride=2),
        nn.ReLU(inplace=True),
        WithShortcut(*_convolution(96, 96), nn.ReLU(inplace=True)),
        nn.Conv2d(96, 48, 1, bias=False),
        nn.BatchNorm2d(48),
        flatten(last_side),
        nn.Dropout(dropout),
        nn.Linear(48 * last_side**2, dim, bias=False),
        nn.BatchNorm1d(dim),
    )


def small(dim: int, side: int, dropout: float) -> nn.Module:
    """Build a network of six convolutions, which is enough to learn real faces in minutes."""
    last_side = (side // 4 + 3) // 4
    return nn.Sequential(
        *_stem(16),
        *_convolution(16, 32, stride=2),
        nn.ReLU(inplace=True),
        *_convolution(32, 32),
        nn.ReLU(inplace=True),
        *_convolution(32, 64, stride=2),
        nn.ReLU(inplace=True),
        *_convolution(64, 64),
        nn.ReLU(inplace=True),
        *_convolution(64, 64),
        flatten(last_side),
        nn.Dropout(dropout),
        nn.Linear(64 * last_side**2, dim, bias=False),
        nn.BatchNorm1d(dim),
    )


def tiny(dim: int, side: int, dropout: float) -> nn.Module:
    """Build a network of two convolutions, for smoke tests.

    It has no BatchNorm, so results do not depend on the world size.
    """
    last_side = (side // 8 + 1) // 2
    return nn.Sequential(
        nn.Conv2d(3, 16, 8, stride=8, bias=False),
        nn.GroupNorm(4, 16),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, stride=2, padding=1, bias=False),
        nn.GroupNorm(4, 16),
        flatten(last_side),
        nn.Dropout(dropout),
        nn.Linear(16 * last_side**2, dim),
    )


def _stem(width: int) -> list[nn.Module]:
    convolution = nn.Conv2d(3, width, 6, stride=4, padding=1, bias=False)
    return [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]


def _convolution(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs)]
