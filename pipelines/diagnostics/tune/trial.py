"""A trial of `svface tune`: the settings that a fresh process is given, and its measurement or failure."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from ...recognize.footprint import Cluster
from ...runtime.config import as_override
from .gradients import Gradients

Changes = Mapping[str, Any]
"""Values by dotted key."""


class Trial(NamedTuple):
    changes: Changes
    number: int = 0
    """Its place in the search. It selects samples of its own, which are not yet in the page cache."""
    timed: bool = True
    kept_bits: int | None = None
    """Round the network's values to so many bits of mantissa, to see what rounding alone does."""


class Machine(NamedTuple):
    cluster: Cluster
    name: str
    has_bfloat16: bool
    cores: int
    identities: int


class Measurement(NamedTuple):
    machine: Machine
    rates: list[float]
    """Samples a second in each stretch of steps."""
    waiting: float
    """The share of the time that went in waiting for data."""
    peak_bytes: int
    """The peak memory of the rank with the most."""
    precision: str
    """The type that the steps computed in, with `auto` resolved."""
    mode: str
    """How the engine ran: eager, compiled or cuda graphs."""
    gradients: Gradients


class Failure(NamedTuple):
    kind: Literal["out of memory", "failed", "timed out"]
    message: str
    exit_code: int = 1


Runner = Callable[[Trial, float], Measurement | Failure]
"""Runs a trial on all ranks, for at most so many seconds."""


def as_overrides(changes: Changes) -> list[str]:
    return [as_override(key, value) for key, value in changes.items()]
