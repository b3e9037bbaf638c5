"""What an export reports. It imports nothing heavy."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Validation:
    """A reduced model's scores on a set of pairs, with flip fusion."""

    accuracy: float
    float32_accuracy: float
    accuracy_change: float
    threshold: float
    """The cosine that gives that accuracy."""
    float32_threshold: float
    threshold_change: float


@dataclass(frozen=True)
class Exported:
    path: Path
    max_error: float
    """The largest distance from the source's embedding, relative to its L2 norm; 0 for unchanged weights."""


@dataclass(frozen=True)
class Reduced(Exported):
    """A float16 or int8 file beside the float32 one. Times are of one crop on one core of this CPU."""

    precision: str
    bytes: int
    float32_bytes: int
    seconds: float
    float32_seconds: float
    speedup: float
    cosine: float
    """The mean cosine between the two files' embeddings of a crop."""
    min_cosine: float
    checked_on: str
    val: Validation | None
