"""The options of `svface clean`. This module imports nothing heavy."""

from dataclasses import dataclass, field
from pathlib import Path

from ...models.preprocessing import Overrides
from ...runtime.errors import InputError

STEPS = "outlier", "relabel", "merge", "duplicate", "overlap"
"""Each has a cosine threshold, which `--STEP-threshold` sets."""


@dataclass(frozen=True)
class CleanOptions:
    model: Path
    data: Path
    out: Path
    against: tuple[Path, ...] = ()
    """Benchmarks whose people must not be in the cleaned set."""
    thresholds: dict[str, float] = field(default_factory=dict)
    """The given thresholds, by their steps. The others are calibrated on the data."""
    person_depth: int | None = None
    images: Path | None = None
    """The folder or set that the paths of a list in `data` start from."""
    flip: bool = True
    overrides: Overrides = field(default_factory=Overrides)
    precision: str = "float32"
    add: tuple[Path, ...] = ()
    """Further sets, whose people are joined with those of `data` by face."""
    update: bool = False
    """Decide anew if the sets have changed since `out` was cleaned."""

    @property
    def sets(self) -> list[Path]:
        return [self.data, *self.add]

    def __post_init__(self) -> None:
        for step, value in self.thresholds.items():
            if step == "outlier" and not -1 <= value < 1:
                raise InputError(f"--outlier-threshold: {value:g} is no cosine below 1. Give -1 to keep all.")
            if step != "outlier" and not 0 < value <= 2:
                raise InputError(
                    f"--{step}-threshold: {value:g} is no cosine above 0. Give 2 to turn the step off."
                )
        if self.thresholds.get("outlier") == -1 and self.thresholds.get("relabel", 2) <= 1:
            raise InputError("--relabel-threshold: moves outliers, and --outlier-threshold -1 finds none.")
        if "overlap" in self.thresholds and not self.against:
            raise InputError("--overlap-threshold: has no effect without a benchmark. Add --against.")
