"""Memory that is reused from step to step, because fresh pages cost more than a pass over them."""

import math
import mmap
import os
import re
import weakref
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

MIB = 1 << 20
# A CPU job's memory limit is often far below what the machine has free, and recomputing costs little.
MAX_DEFAULT_ON_CPU = 2048 * MIB
HUGE_PAGES_FROM = 32 * MIB


def new_table(rows: int, dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a table of zeros. A large one on a CPU asks for huge pages, to reach scattered rows sooner."""
    size = rows * dim * dtype.itemsize
    if device.type == "cpu" and size >= HUGE_PAGES_FROM:
        with suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            memory.madvise(mmap.MADV_HUGEPAGE)
            # Writing the zeros claims the memory now, and not hours into a run.
            return torch.frombuffer(memory, dtype=dtype).view(rows, dim).zero_().detach()
    return torch.zeros(rows, dim, dtype=dtype, device=device)


class Scratch:
    """Named buffers. Asking for a name again hands out the same memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def __call__(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape)
        buffer = self._buffers.get((name, dtype))
        if buffer is None or len(buffer) < size:
            with torch.inference_mode(False):  # training may write to it later
                buffer = self._buffers[name, dtype] = torch.empty(size, dtype=dtype, device=self.device)
        return buffer[:size].view(shape)


class Workspace:
    """Lends memory for kept tiles, up to a budget. A loan ends when its tensor is dropped."""

    def __init__(self, megabytes: float | None, device: torch.device) -> None:
        self.device = device
        if megabytes is None:
            self._budget_left = default_workspace(_free_bytes(device), device.type == "cpu")
        else:
            self._budget_left = int(megabytes * MIB)
        self._returned_buffers: defaultdict[int, list[Tensor]] = defaultdict(list)

    def lend(self, shape: tuple[int, int], dtype: torch.dtype) -> Tensor | None:
        """Return a tensor of this shape, or None if the budget has no room for it."""
        size = math.prod(shape) * dtype.itemsize
        if self._returned_buffers[size]:
            buffer = self._returned_buffers[size].pop()
        elif self._make_room(size):
            self._budget_left -= size
            buffer = torch.empty(size, dtype=torch.uint8, device=self.device)
        else:
            return None
        loan = buffer.view(dtype).view(shape)
        weakref.finalize(loan, self._returned_buffers[size].append, buffer)
        return loan

    def _make_room(self, size: int) -> bool:
        """Free idle buffers of other sizes, but only if that is enough."""
        if (
            self._budget_left + sum(other * len(idle) for other, idle in self._returned_buffers.items())
            < size
        ):
            return False
        for other, idle in self._returned_buffers.items():
            while idle and self._budget_left < size:
                idle.pop()
                self._budget_left += other
        return True


def default_workspace(free_bytes: int, on_cpu: bool) -> int:
    """Return the default budget for kept tiles in bytes: a quarter of what is free, capped on a CPU."""
    return min(free_bytes // 4, MAX_DEFAULT_ON_CPU) if on_cpu else free_bytes // 4


def _free_bytes(device: torch.device) -> int:
    """Return the device's free memory. On a CPU, it is this rank's share of the machine's."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    meminfo = Path("/proc/meminfo")
    available = re.search(r"MemAvailable:\s*(\d+) kB", meminfo.read_text()) if meminfo.exists() else None
    if not available:
        return 2 * MAX_DEFAULT_ON_CPU
    return int(available[1]) * 1024 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
