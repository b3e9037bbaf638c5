"""What a process sets up for the machine that it runs on: kernel caches, and the allocator."""

import ctypes
import os
import platform
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from ..permissions import GROUP, OTHERS, PRIVATE_FOLDER

# Options of glibc's mallopt, with the values that it has in a process that uses large blocks.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
USUAL_MALLOC = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 64 << 20}
KEEPING_MALLOC = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}


def cache_folder() -> Path:
    """Return svface's cache, which is made for this user alone, since it holds names and embeddings."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "svface"
    with suppress(OSError):  # whoever writes there explains it
        folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        if (status := folder.stat()).st_mode & (GROUP | OTHERS) and status.st_uid == os.getuid():
            folder.chmod(status.st_mode & PRIVATE_FOLDER)
    return folder


def set_kernel_caches() -> None:
    """Give Triton and Inductor a cache for this node, unless the user has named one.

    Nodes that share a cache race on a network file system, and SLURM often clears /tmp after a job.
    """
    folder = cache_folder() / "kernels" / socket.gethostname()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):  # torch would fail on import. The index's cache gives the warning
        folder = Path(tempfile.gettempdir(), f"svface-kernels-{os.getuid()}")
    for variable, name in ("TRITON_CACHE_DIR", "triton"), ("TORCHINDUCTOR_CACHE_DIR", "inductor"):
        # Inductor writes its own default into the variable, and sbatch passes that on.
        given = os.environ.get(variable)
        if not given or Path(given).name.startswith("torchinductor_"):
            os.environ[variable] = str(folder / name)


def keep_freed_memory(keep: bool) -> None:
    """Make glibc keep freed memory, or restore its usual settings.

    glibc hands each large tensor's pages back, so a step on a CPU spends much of its time in faults.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for option, value in (KEEPING_MALLOC if keep else USUAL_MALLOC).items():
            libc.mallopt(option, value)
        if not keep:
            libc.malloc_trim(0)
