"""A backbone's repeated block, which is the unit of activation (gradient) checkpointing."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

CONTAINERS = list, dict  # torch.compile cannot trace `list | dict`


class Block(nn.Module):
    """The base class that marks a built-in network's blocks.

    Other networks' are found from their structure.
    """


def blocks_of(network: nn.Module) -> list[nn.Module]:
    marked: list[nn.Module] = [module for module in network.modules() if isinstance(module, Block)]
    return marked or list(dict.fromkeys(_innermost_blocks(network)))


def recompute_blocks(network: nn.Module) -> bool:
    """Turn activation checkpointing on, and return whether the network has any block for it.

    BatchNorm then counts each batch a second time in the backward pass, which the caller must undo.
    """
    blocks = blocks_of(network)
    for block in blocks:
        block.forward = partial(_checkpointed, type(block).forward, block)
    return bool(blocks)


def _checkpointed(forward: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # A list, such as DenseNet's of feature maps, may have grown by the time of the backward pass.
    if torch.is_grad_enabled() and not any(isinstance(x, CONTAINERS) for x in (*args, *kwargs.values())):
        return checkpoint(partial(forward, block, **kwargs), *args, use_reentrant=False)
    return forward(block, *args, **kwargs)


def _innermost_blocks(parent: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of a Sequential or ModuleList that have several layers and no such member inside."""
    for child in parent.children():
        if inner := list(_innermost_blocks(child)):
            yield from inner
        elif isinstance(parent, nn.Sequential | nn.ModuleList) and _can_be_recomputed(child):
            yield child


def _can_be_recomputed(module: nn.Module) -> bool:
    layers = [layer for layer in module.modules() if list(layer.parameters(recurse=False))]
    first = next(layer for layer in module.modules() if not list(layer.children()))
    return len(layers) > 1 and not getattr(first, "inplace", False)  # which would overwrite the saved input
