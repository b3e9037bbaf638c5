"""A copy of a network's buffers, such as BatchNorm's statistics, with which to undo a forward pass."""

import torch
from torch import Tensor


class _Flat:
    """A copy of buffers of one type in one tensor, so that a single launch serves them all."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self.whole = torch.cat([buffer.detach().flatten() for buffer in buffers])
        parts = self.whole.split([buffer.numel() for buffer in buffers])
        self.parts = [part.view(buffer.shape) for part, buffer in zip(parts, buffers, strict=True)]


class BufferBackup:
    def __init__(self, live: list[Tensor]) -> None:
        self.live = live
        by_type = ([buffer for buffer in live if buffer.dtype == dtype] for dtype in {b.dtype for b in live})
        self._groups = [(group, _Flat(group), _Flat(group)) for group in by_type]

    def save(self) -> None:
        for live, saved, _ in self._groups:
            torch._foreach_copy_(saved.parts, live)

    def restore(self) -> None:
        for live, saved, _ in self._groups:
            torch._foreach_copy_(live, saved.parts)

    def save_or_restore(self, save: Tensor) -> None:
        """Save or restore the buffers, by a flag that stays on the device."""
        for live, saved, latest in self._groups:
            torch._foreach_copy_(latest.parts, live)
            torch.where(save, latest.whole, saved.whole, out=saved.whole)
        self.restore()
