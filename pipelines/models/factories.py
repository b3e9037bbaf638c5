"""Users' own backbone factories: importing one by name, and checking the network that it builds."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ..runtime.errors import InputError, SvfaceError

_layers_built: WeakSet[nn.Module] = WeakSet()


def import_factory(name: str) -> Callable[..., nn.Module]:
    """Import `package.module:factory` from Python's path or, failing that, from the current folder."""
    module, _, attributes = name.partition(":")
    package = module.partition(".")[0]
    if package not in sys.modules and not find_spec(package):
        invalidate_caches()
        if not any(Path(package + suffix).exists() for suffix in ("", ".py")):
            raise InputError(
                f"model.name: there is no module {package} in {Path.cwd()} or on Python's path. "
                "Run svface from its folder, install it, or add its folder to PYTHONPATH."
            )
        sys.path.append(os.fspath(Path.cwd()))  # last, so that it shadows no installed package
    failure = f"model.name: {name} cannot be imported"
    # The caller may be building on the meta device, which the module's own tensors must not be made on.
    with _explained(failure, "Check the name, and the module's code."), torch.device("cpu"):
        return reduce(getattr, attributes.split("."), import_module(module))  # type: ignore[return-value]


def build_checked(name: str, factory: Callable[..., nn.Module], arguments: dict[str, Any]) -> nn.Module:
    """Build the network and run it once, which also gives lazy layers their shapes."""
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"model.name: {name} cannot be called with {', '.join(arguments)} ({error}). A factory takes "
            "dim, side, dropout and the keys of model.options as keywords."
        ) from error
    with _explained(f"model.name: {name} cannot be built", "Check model.options and model.side."):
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
    with _explained(failure, "Check model.side, and the network's code."), torch.no_grad():
        output = network.eval()(torch.zeros(2, 3, side, side))
    if not isinstance(output, Tensor) or output.shape != (2, dim):
        found = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"model.name: {name} gives {found} for 2 images. It must give one tensor of shape [2, {dim}], "
            "where the second number is model.dim."
        )


@contextmanager
def _explained(failure: str, remedy: str) -> Iterator[None]:
    """Turn an error in the user's code into one message, which names the line that raised it."""
    try:
        yield
    except (SvfaceError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        libraries = "<", *(str(Path(file).parent) for file in (torch.__file__, __file__))
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(libraries)]
        place = f", at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{failure} ({type(error).__name__}: {cause}{place}). {remedy}") from error
