"""arcface_torch's network families, narrowed until a CPU can train them. Both programs build theirs so."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn

# A width of the full network, and what takes its place.
MBF_WIDTHS = {64: 8, 128: 8, 256: 32, 512: 128}
IRESNET_WIDTHS = {64: 8, 128: 16, 256: 32, 512: 64, 512 * 49: 64 * 49}
WIDTH_ARGUMENTS = {
    nn.Conv2d: ("in_channels", "out_channels", "groups"),
    nn.BatchNorm2d: ("num_features",),
    nn.PReLU: ("num_parameters",),
    nn.Linear: ("in_features",),
}


@contextmanager
def narrowed(widths: dict[int, int]) -> Iterator[None]:
    """Replace the widths of the layers that are built inside, so that each program initialises its own."""

    def narrowing(build: Any, names: tuple[str, ...]) -> Any:
        def build_narrow(*arguments: Any, **keywords: Any) -> None:
            call = inspect.signature(build).bind(*arguments, **keywords)
            call.arguments |= {k: widths.get(v, v) for k, v in call.arguments.items() if k in names}
            build(*call.args, **call.kwargs)

        return build_narrow

    with ExitStack() as stack:
        for layer, names in WIDTH_ARGUMENTS.items():
            stack.enter_context(patch.object(layer, "__init__", narrowing(layer.__init__, names)))
        yield


def mbf(dim: int, side: int, dropout: float) -> nn.Module:
    """svface's MobileFaceNet with one bottleneck in each stage, for `model.name=narrow_networks:mbf`."""
    from svface.pipelines.models.backbones.mobilefacenet import mobilefacenet

    with narrowed(MBF_WIDTHS):
        return mobilefacenet(dim, side, dropout, width=128, depths=(0, 1, 1, 1))


def iresnet(dim: int, side: int, dropout: float) -> nn.Module:
    """svface's IResNet with one block in each stage, for `model.name=narrow_networks:iresnet`."""
    from svface.pipelines.models.backbones.iresnet import iresnet

    with narrowed(IRESNET_WIDTHS):
        return iresnet(dim, side, dropout, depths=(1, 1, 1, 1))
