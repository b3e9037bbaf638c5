"""Checks that all ranks have the same config and data. Under torchrun, each node has its own command line."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..runtime.errors import InputError
from ..runtime.job import Job
from .settings import RunConfig


def require_same_config(
    config: RunConfig, local_keys: Iterable[str], job: Job, instead: Mapping[str, Any] | None = None
) -> None:
    """Refuse ranks whose configs differ.

    `local_keys` may differ from node to node, and `instead` gives what to compare for other keys.
    """
    own = config.flat() | dict.fromkeys(local_keys) | dict(instead or {})
    first, *others = job.gather(own)
    for rank, other in enumerate(others, 1):
        if key := next((key for key in first | other if other.get(key) != first.get(key)), None):
            raise InputError(
                f"{key}: is {first.get(key)} on rank 0 and {other.get(key)} on rank {rank}. "
                "Give all nodes the same config."
            )


def require_same_data(fingerprint: str, job: Job) -> None:
    """Refuse ranks whose data differ, since one path can lead to other data on each node."""
    fingerprints = job.gather(fingerprint)
    if others := [rank for rank, each in enumerate(fingerprints) if each != fingerprints[0]]:
        raise InputError(
            f"data.train: rank {others[0]} finds other images or labels there than rank 0. "
            "Give a path that all nodes share, or copy the data to each again."
        )
