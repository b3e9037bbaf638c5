"""Building a backbone that is not svface's own, with the checks that such a network needs."""

import inspect
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ..runtime.errors import InputError
from ..runtime.user_code import explained

_layers_built: WeakSet[nn.Module] = WeakSet()


def build_checked(name: str, factory: Callable[..., nn.Module], arguments: dict[str, Any]) -> nn.Module:
    """Build the network and run it once, which also gives lazy layers their shapes."""
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"model.name: {name} cannot be called with {', '.join(arguments)} ({error}). A factory takes "
            "dim, side, dropout and the keys of model.options as keywords."
        ) from error
    with explained(f"model.name: {name} cannot be built", "Check model.options and model.side."):
        network = factory(**arguments)
    if not isinstance(network, nn.Module):
        raise InputError(f"model.name: {name} returns a {type(network).__name__}. Return a torch.nn.Module.")
    layers = [layer for layer in network.modules() if list(layer.parameters(recurse=False))]
    if any(layer in _layers_built for layer in layers):
        raise InputError(
            f"model.name: {name} returns layers that it has returned before, so validation would change the "
            "network in training. Create all layers inside the factory, or return a copy.deepcopy."
        )
    _layers_built.update(layers)
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise InputError(f"model.name: {name} has no trainable parameters. Unfreeze at least one layer.")
    _check_output(name, network, arguments["dim"], arguments["side"])
    return network.train()


def _check_output(name: str, network: nn.Module, dim: int, side: int) -> None:
    failure = f"model.name: {name} fails on a batch of shape [2, 3, {side}, {side}]"
    with explained(failure, "Check model.side, and the network's code."), torch.no_grad():
        output = network.eval()(torch.zeros(2, 3, side, side))
    if not isinstance(output, Tensor) or output.shape != (2, dim):
        found = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"model.name: {name} gives {found} for 2 images. It must give one tensor of shape [2, {dim}], "
            "where the second number is model.dim."
        )
