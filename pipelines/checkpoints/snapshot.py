"""A copy in host memory of what a checkpoint holds, so that training need not wait for the disk."""

import mmap
import resource
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress

import psutil
import torch
from torch import Tensor

from ..runtime.hardware.memory import MIB, spare_memory
from ..runtime.job import Job
from .checkpoint import PartContents

HUGE_PAGE = 2 * MIB
RESERVE = 256 * MIB  # for each rank, beyond the most that it has needed so far


class Snapshots:
    """Copies of a checkpoint's tensors in host memory.

    Each overwrites the one before, since fresh pages cost several times as much as the copy.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._buffers: dict[tuple[str, str], Tensor] = {}

    def take(self, files: Sequence[PartContents]) -> list[PartContents] | None:
        """Copy the files' tensors. All ranks call it, and those of a node that lacks the memory get None."""
        live = {(file.name, name): tensor for file in files for name, tensor in file.tensors.items()}
        new = {key: tensor for key, tensor in live.items() if key not in self._buffers}
        if not self._node_has_room(sum(tensor.nbytes for tensor in new.values())):
            return None
        try:
            self._buffers |= {key: _host_buffer(tensor) for key, tensor in new.items()}
        except OSError:  # a kernel that does not overcommit can still refuse
            return None
        for key, tensor in live.items():
            self._buffers[key].copy_(tensor.detach())
        return [
            file._replace(tensors={name: self._buffers[file.name, name] for name in file.tensors})
            for file in files
        ]

    def release(self) -> None:
        self._buffers = {}

    def _node_has_room(self, size: int) -> bool:
        """Return whether this node has the memory for a snapshot.

        The steps that follow must be able to reach their peak again, beside the copy.
        """
        host, used = socket.gethostname(), psutil.Process().memory_info().rss
        needed = size + max(0, _peak_memory() - used) + RESERVE if size else 0
        ranks = [rank[1:] for rank in self._job.gather((host, needed, used)) if rank[0] == host]
        needed, used = map(sum, zip(*ranks, strict=True))
        # The second exchange also keeps any rank from copying while another still looks.
        return (host, False) not in self._job.gather((host, needed <= spare_memory(used)))


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _host_buffer(like: Tensor) -> Tensor:
    if like.nbytes < HUGE_PAGE:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")
    memory = mmap.mmap(-1, like.nbytes, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # where Linux has them, they halve the time of the first copy
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=like.dtype).view(like.shape)
