"""A copy of a network's buffers, such as BatchNorm's statistics, with which to undo a forward pass."""

from typing import NamedTuple

import torch
from torch import Tensor


class _Flat(NamedTuple):
    """Buffers of one type in one tensor, so that a single launch serves them all."""

    whole: Tensor
    parts: list[Tensor]

    @classmethod
    def copy_of(cls, buffers: list[Tensor]) -> "_Flat":
        whole = torch.cat([buffer.detach().flatten() for buffer in buffers])
        parts = whole.split([buffer.numel() for buffer in buffers])
        return cls(whole, [part.view(buffer.shape) for part, buffer in zip(parts, buffers, strict=True)])


class BufferBackup:
    def __init__(self, live: list[Tensor]) -> None:
        self.live = live
        by_type = ([buffer for buffer in live if buffer.dtype == dtype] for dtype in {b.dtype for b in live})
        self._groups = [(group, _Flat.copy_of(group), _Flat.copy_of(group)) for group in by_type]

    def save(self) -> None:
        for live, saved, _ in self._groups:
            torch._foreach_copy_(saved.parts, live)

    def restore(self) -> None:
        for live, saved, _ in self._groups:
            torch._foreach_copy_(live, saved.parts)

    def save_or_restore(self, save: Tensor) -> None:
        """Do one or the other, by a flag that stays on the device."""
        for live, saved, latest in self._groups:
            torch._foreach_copy_(latest.parts, live)
            torch.where(save, latest.whole, saved.whole, out=saved.whole)
        self.restore()
