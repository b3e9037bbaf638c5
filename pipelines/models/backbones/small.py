"""Networks that train on a CPU. Each downsamples the image in its first layer, where most work would be."""

from torch import Tensor, nn

from .layers import conv, flatten, output_layers, unit


class WithShortcut(nn.Sequential):
    """Layers whose output is added to their input."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


def medium(dim: int, side: int, dropout: float) -> nn.Module:
    """Build a wider `small` with shortcuts, which learns more in the same time.

    Its last map is narrowed, because Muon's cost grows quickly with the output layer's size.
    """
    return nn.Sequential(
        *_stem(24),
        *unit(24, 48, stride=2),
        WithShortcut(*unit(48, 48)),
        *unit(48, 96, stride=2),
        WithShortcut(*unit(96, 96)),
        *unit(96, 48, 1, relu=False),
        *output_layers(48, (side // 4 + 3) // 4, dim, dropout, bias=False).values(),
    )


def small(dim: int, side: int, dropout: float) -> nn.Module:
    """Build a network of six convolutions, which is enough to learn real faces in minutes."""
    return nn.Sequential(
        *_stem(16),
        *unit(16, 32, stride=2),
        *unit(32, 32),
        *unit(32, 64, stride=2),
        *unit(64, 64),
        *unit(64, 64, relu=False),
        *output_layers(64, (side // 4 + 3) // 4, dim, dropout, bias=False).values(),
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
        conv(16, 16, 3, stride=2),
        nn.GroupNorm(4, 16),
        flatten(last_side),
        nn.Dropout(dropout),
        nn.Linear(16 * last_side**2, dim),
    )


def _stem(width: int) -> list[nn.Module]:
    convolution = nn.Conv2d(3, width, 6, stride=4, padding=1, bias=False)
    return [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
