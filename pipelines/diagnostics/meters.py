"""Measures time and memory, and what a device can do at best."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

# Products are timed at these tile sizes, and the fastest counts.
TILE_ROWS = {"cpu": (2048, 8192), "cuda": (32768, 262144)}


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    started = now(device)
    for _ in range(repeats):
        work()
    return (now(device) - started) / repeats


def in_turns(
    sides: Sequence[Callable[[], object]], device: torch.device, rounds: int, repeats: int = 1
) -> list[list[float]]:
    """Return the seconds of each side in each round, after one round that warms all sides up alike.

    The sides take turns, so that a busy spell of the machine slows them all.
    """
    _, *timed = ([seconds(side, device, repeats) for side in sides] for _ in range(1 + rounds))
    return [list(column) for column in zip(*timed, strict=True)]


def memory(device: torch.device) -> tuple[int, int]:
    """Return the bytes in use now and at the peak: torch's allocations on a GPU, the process's on Linux."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    current, peak = (int(status[key].split()[0]) * 1024 for key in ("VmRSS", "VmHWM"))
    return current, peak


def product_seconds(rows: int, batch: int, dim: int, dtype: torch.dtype, device: torch.device) -> float:
    """Time a step's three matrix products alone, on buffers that are reused and so stay in the cache."""

    def at_tile_size(size: int) -> float:
        x, pulled = (torch.randn(batch, dim, dtype=dtype, device=device) for _ in range(2))
        w, grad = (torch.randn(size, dim, dtype=dtype, device=device) for _ in range(2))
        logits = x @ w.T

        def products() -> None:
            torch.mm(x, w.T, out=logits)
            torch.mm(logits, w, out=pulled)
            torch.mm(logits.T, x, out=grad)

        products()
        return seconds(products, device, math.ceil(min(rows, 32768) / size)) * rows / size

    return min(at_tile_size(size) for size in {max(1, min(size, rows)) for size in TILE_ROWS[device.type]})


def traffic_seconds(size_in_bytes: int, device: torch.device) -> float:
    """Time one read and one write of so many bytes of main memory."""
    buffer = torch.ones(1 << 26, device=device)
    return min(seconds(buffer.neg_, device) for _ in range(3)) * size_in_bytes / buffer.nbytes
