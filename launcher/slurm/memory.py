"""The memory that a job asks SLURM for. A site's default, often a few GiB, would get a large run killed."""

import logging
import os
from collections.abc import Sequence

from ...pipelines.runtime.programs import output_of

log = logging.getLogger(__name__)

MIB = 1 << 20
OPTIONS = "--mem", "--mem-per-cpu", "--mem-per-gpu"
VARIABLES = "SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"
UNTRACKED_MIB = 1  # what a node has where the site does not schedule memory


def is_chosen(options: Sequence[str]) -> bool:
    """Return whether the user has asked for memory, among these sbatch options or in the environment."""
    return any(option.partition("=")[0] in OPTIONS for option in options) or any(map(os.getenv, VARIABLES))


def memory_option(needed_bytes: int, partition: str | None) -> str | None:
    """Return the value of `--mem`, or None where the site does not schedule memory."""
    needed, largest = -(-needed_bytes // MIB), _largest_node_mib(partition)
    if largest == UNTRACKED_MIB:
        return None
    if largest and needed > largest:
        log.warning(
            "The job may need %.0f GiB on each node, and the largest has %.0f, so it asks for all "
            "of a node's memory. If it is killed for lack of it, use more nodes.",
            needed / 1024, largest / 1024,
        )  # fmt: skip
        return "0"
    return f"{needed}M"


def _largest_node_mib(partition: str | None) -> int | None:
    """Return the memory of the partition's largest node, or None if `sinfo` does not say."""
    partition = partition or os.environ.get("SBATCH_PARTITION")
    listed = output_of("sinfo", "--noheader", "--Node", "--format=%P %m", seconds=20)
    nodes = (line.rpartition(" ")[::2] for line in listed.splitlines())
    return max(
        (
            int(size)
            for name, size in nodes  # the default partition's name ends in a star
            if size.isdecimal() and (name.rstrip("*") in partition.split(",") if partition else "*" in name)
        ),
        default=None,
    )
