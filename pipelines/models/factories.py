"""Building a backbone from its settings, with the checks that a network needs if it is not svface's own."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from importlib import import_module
from weakref import WeakSet

import torch
from torch import Tensor, memory_format, nn

from ..runtime.errors import InputError
from ..runtime.hardware.layout import keep_channels_first
from ..runtime.user_code import explained, import_named
from .backbones.timm_network import TimmNetwork
from .registry import NETWORKS, TIMM, registered_backbones
from .settings import ModelSettings

_layers_built: WeakSet[nn.Module] = WeakSet()


def build_backbone(settings: ModelSettings) -> nn.Module:
    """Build a randomly initialised backbone, which maps normalised NCHW images to raw [N, dim] embeddings.

    It imports a name of the form `module:factory`, so check first a name that comes from a model file.
    """
    name, common = settings.name, {"dim": settings.dim, "side": settings.side, "dropout": settings.dropout}
    if name in NETWORKS:
        module, function, arguments = NETWORKS[name]
        return getattr(import_module(f".backbones.{module}", __package__), function)(**common, **arguments)
    if name.startswith(TIMM):
        return _build_checked(settings, partial(TimmNetwork, settings))
    factory = registered_backbones().get(name) or import_named("model.name", name)
    keywords = common | deepcopy(settings.options)
    try:
        inspect.signature(factory).bind(**keywords)
    except TypeError as error:
        raise InputError(
            f"model.name: {name} cannot be called with {', '.join(keywords)} ({error}). A factory takes "
            "dim, side, dropout and the keys of model.options as keywords."
        ) from error
    return _build_checked(settings, partial(factory, **keywords))


def skeleton(settings: ModelSettings) -> nn.Module:
    """Return the backbone on the meta device, for its shapes, or on the CPU if its code needs real values."""
    with suppress(InputError), warnings.catch_warnings(action="ignore"), torch.device("meta"):
        return build_backbone(settings)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        return build_backbone(settings)


def _build_checked(settings: ModelSettings, build: Callable[[], nn.Module]) -> nn.Module:
    """Build the network and try it, which also gives lazy layers their shapes."""
    name = settings.name
    with explained(f"model.name: {name} cannot be built", "Check model.options and model.side."):
        network = build()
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
    _check_output(settings, network, training=False, layout=torch.contiguous_format)
    with _state_kept(network):
        _check_output(settings, network, training=True, layout=torch.contiguous_format)
        try:
            network.to(memory_format=torch.channels_last)
            for training in False, True:
                _check_output(settings, network, training, torch.channels_last)
        except (InputError, RuntimeError):
            keep_channels_first(network)
    return network.to(memory_format=torch.contiguous_format).train()


def check_smaller_sides(name: str, network: nn.Module, sides: Sequence[int]) -> None:
    """Refuse a network that cannot train on crops of these sides."""
    remedy = "Pool or resize its last feature map to a fixed size, or set 'resize.sides=[]'."
    device = next(network.parameters()).device
    for side in sides:
        failure = f"resize.sides: {name} fails on crops of {side} pixels"
        with explained(failure, remedy), _state_kept(network), torch.no_grad():
            network(torch.zeros(2, 3, side, side, device=device))


@contextmanager
def _state_kept(network: nn.Module) -> Iterator[None]:
    """Restore the buffers and the random state afterwards, which passes in training mode change."""
    saved = {name: buffer.clone() for name, buffer in network.named_buffers()}
    with torch.random.fork_rng(devices=[]):
        yield
    for name, value in saved.items():
        owner, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(owner), attribute, value)


def _check_output(model: ModelSettings, network: nn.Module, training: bool, layout: memory_format) -> None:
    name, dim, side, mode = model.name, model.dim, model.side, " in training mode" * training
    failure = f"model.name: {name} fails on a batch of shape [2, 3, {side}, {side}]{mode}"
    with explained(failure, "Check model.side, and the network's code."), torch.no_grad():
        output = network.train(training)(torch.zeros(2, 3, side, side).contiguous(memory_format=layout))
    if not isinstance(output, Tensor) or output.shape != (2, dim):
        found = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"model.name: {name} gives {found} for 2 images{mode}. It must give one tensor of shape "
            f"[2, {dim}], where the second number is model.dim."
        )
