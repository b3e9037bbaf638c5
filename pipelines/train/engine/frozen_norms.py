"""Finds the BatchNorm layers that a user has frozen. torch would go on changing their running statistics."""

from torch import nn


def frozen_norms(network: nn.Module) -> list[nn.Module]:
    """Return the layers with running statistics whose parameters all have `requires_grad=False`.

    One with no parameters is frozen if the module that holds it is.
    """
    return [
        layer
        for holder in network.modules()
        for layer in holder.children()
        if getattr(layer, "track_running_stats", False)
        and _is_frozen(layer if list(layer.parameters()) else holder)
    ]


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}
