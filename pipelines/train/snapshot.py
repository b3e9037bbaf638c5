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

from ..runtime.job import Job
from ..runtime.memory import MIB, spare_memory
from .checkpoint import Contents

HUGE_PAGE = 2 * MIB
RESERVE = 256 * MIB  # for each rank, beyond the most that it has needed so far


class Snapshots:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._peak: int | None = None

    def take(self, files: Sequence[Contents]) -> list[Contents] | None:
        """All ranks call it. Those of a node that lacks the memory get None."""
        if self._node_has_room(sum(tensor.nbytes for file in files for tensor in file.tensors.values())):
            with suppress(OSError):  # a kernel that does not overcommit can still refuse
                return [
                    file._replace(tensors={name: _copy(tensor) for name, tensor in file.tensors.items()})
                    for file in files
                ]
        return None

    def _node_has_room(self, size: int) -> bool:
        """The steps that follow must be able to reach their peak again, beside the copy."""
        if self._peak is None:  # later it would include the copies
            self._peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            self._peak *= 1 if sys.platform == "darwin" else 1024
        host, used = socket.gethostname(), psutil.Process().memory_info().rss
        needed = size + max(0, self._peak - used) + RESERVE
        ranks = [rank[1:] for rank in self._job.gather((host, needed, used)) if rank[0] == host]
        needed, used = map(sum, zip(*ranks, strict=True))
        # The second exchange also keeps any rank from copying while another still looks.
        return (host, False) not in self._job.gather((host, needed <= spare_memory(used)))


def _copy(tensor: Tensor) -> Tensor:
    """A large one gets its own mapping, which goes back to the system as soon as its file is written."""
    if tensor.nbytes < HUGE_PAGE:
        return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    memory = mmap.mmap(-1, tensor.nbytes, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # where Linux has them, they more than halve the time
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
