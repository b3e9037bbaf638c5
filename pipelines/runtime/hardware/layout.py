"""A network's memory layout. Channels-last is faster, but code that calls `view` can fail in it."""

from weakref import WeakSet

import torch
from torch import nn

_channels_first: WeakSet[nn.Module] = WeakSet()


def keep_channels_first(network: nn.Module) -> None:
    _channels_first.add(network)


def layout_of(network: nn.Module, channels_last: bool) -> torch.memory_format:
    return (
        torch.channels_last if channels_last and network not in _channels_first else torch.contiguous_format
    )
