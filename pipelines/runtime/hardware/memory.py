"""The memory that a node has left for this job, which is often far less than what is free."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MIB = 1 << 20
OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the files of limits, that of the use, and the prefix of a whole subtree's statistics.
V2 = ("memory.max", "memory.high"), "memory.current", ""
V1 = ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"


def spare_memory(used_by_job: int | None = None) -> int:
    """Return the bytes that the ranks of this node may still take together. File caches count as spare.

    `used_by_job` is what those ranks hold now, for SLURM's limit. By default it is this process's.
    """
    own = psutil.Process().memory_info()
    spares = [psutil.virtual_memory().available, *_spare_in_cgroups()]
    if granted := _granted_by_slurm():  # without cgroups SLURM polls, and kills a job that has passed it
        spares.append(granted - (own.rss if used_by_job is None else used_by_job))
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        spares.append(addresses - own.vms)
    return max(0, min(spares))


def _spare_in_cgroups() -> Iterator[int]:
    """Yield the spare bytes under each cgroup limit.

    A limit can stand at any level: SLURM puts it on the job, and the task is three folders below.
    """
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, (limits, use, prefix) = (CGROUPS / "memory", V1) if controllers else (CGROUPS, V2)
        own = Path(path.lstrip("/"))
        for folder in (root / level for level in (own, *own.parents)):
            for limit in limits:
                with suppress(OSError, ValueError, KeyError):  # a level that a container hides, or "max"
                    stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    cached = sum(int(stat[f"{prefix}{kind}_file"]) for kind in ("active", "inactive"))
                    yield int((folder / limit).read_text()) - int((folder / use).read_text()) + cached


def _granted_by_slurm() -> int:
    """Return the bytes that SLURM has granted on this node, or 0 for no limit."""

    def number(name: str) -> int:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else 0

    each = number("MEM_PER_CPU") * number("CPUS_ON_NODE") or number("MEM_PER_GPU") * number("GPUS_ON_NODE")
    return (number("MEM_PER_NODE") or each) * MIB
