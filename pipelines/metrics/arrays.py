"""NumPy and torch behind one small interface, so that each search is written once and runs on either."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..runtime.hardware.device import Device
from ..runtime.job import Job
from .roc import BINS, histogram

if TYPE_CHECKING:
    import torch

Array = Any
"""A NumPy array or a torch tensor."""


class Arrays:
    """NumPy arrays. `xp` is the library, for the functions that both have under one name."""

    xp: Any = np
    device: Any = Device("cpu")

    def put(self, values: Array, dtype: Any = None) -> Array:
        """Return the values as an array on this device, with no copy if they are one already."""
        return np.asarray(values, dtype)

    def fetch(self, values: Array) -> np.ndarray:
        """Return an array of this device as a NumPy array."""
        return values

    def zeros(self, shape: int | tuple[int, int], dtype: Any) -> Array:
        return self.xp.zeros(shape, dtype=dtype, device=str(self.device))

    def matmul(self, left: Array, right: Array, out: Array) -> None:
        np.matmul(left, right, out=out)

    def largest(self, values: Array, count: int) -> tuple[Array, Array]:
        """Return the `count` largest values of each row in any order, and their columns."""
        columns = values.argmax(1)[:, None] if count == 1 else values.argpartition(-count)[:, -count:]
        return np.take_along_axis(values, columns, 1), columns

    def histogram(self, cosines: Array) -> np.ndarray:
        """Count the finite cosines in `BINS` bins from -1 to 1."""
        return histogram(cosines[np.isfinite(cosines)])

    def count(self, totals: Array, indices: Array) -> None:
        """Add one to `totals` at each of the indices, which may repeat."""
        np.add.at(totals, indices, 1)

    def sum_over_ranks(self, values: Array, job: Job) -> np.ndarray:
        return np.sum(job.gather(values), axis=0)


class TorchArrays(Arrays):
    """Tensors on a torch device, which use a GPU or all of a CPU's cores."""

    def __init__(self, device: torch.device | Device) -> None:
        import torch

        self.xp, self.device = torch, torch.device(str(device))

    def put(self, values: Array, dtype: Any = None) -> Array:
        return self.xp.as_tensor(values).to(self.device).to(dtype=dtype)

    def fetch(self, values: Array) -> np.ndarray:
        return values.cpu().numpy()

    def matmul(self, left: Array, right: Array, out: Array) -> None:
        from ..runtime.hardware.precision import full_precision

        with full_precision(self.device):
            self.xp.mm(left, right, out=out)

    def largest(self, values: Array, count: int) -> tuple[Array, Array]:
        return values.topk(count, sorted=False)

    def histogram(self, cosines: Array) -> np.ndarray:
        return self.fetch(cosines.mul(1 - 1e-5).histc(BINS, -1, 1))  # rounding can take a cosine past 1

    def count(self, totals: Array, indices: Array) -> None:
        totals.index_add_(0, indices, self.xp.ones_like(indices))

    def sum_over_ranks(self, values: Array, job: Job) -> np.ndarray:
        return self.fetch(job.sum(values))
