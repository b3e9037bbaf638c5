"""Networks that train on a CPU. Both downsample the image in their first layer, where most work would be."""

from torch import nn

from .output_map import flatten


def small(dim: int, side: int, dropout: float) -> nn.Module:
    """Build a network of six convolutions, which is enough to learn real faces in minutes."""
    last_side = (side // 4 + 3) // 4
    return nn.Sequential(
        nn.Conv2d(3, 16, 6, stride=4, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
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


def _convolution(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs)]
