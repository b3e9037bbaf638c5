"""How long a job waits for a rank. They are environment variables, which every launcher passes on."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass

from ...pipelines.runtime.errors import InputError

JOIN, HANG = "SVFACE_JOIN_TIMEOUT", "SVFACE_HANG_TIMEOUT"
MOST_SECONDS = 1_000_000
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Timeouts:
    join: float
    """Seconds for the rendezvous, and again for the first collective."""
    hang: float
    """Seconds without a heartbeat."""

    @classmethod
    def from_environment(cls) -> "Timeouts":
        return cls(_seconds(JOIN, 120), _seconds(HANG, 600))


def _seconds(name: str, default: float) -> float:
    text, seconds = os.environ.get(name) or str(default), math.nan
    with suppress(ValueError):
        seconds = float(text)
    if not 1 <= seconds <= MOST_SECONDS:
        raise InputError(f"{name}: {text!r} is not valid. Give seconds, from 1 to {MOST_SECONDS}.")
    return seconds
