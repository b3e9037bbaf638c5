"""What can be decided about an image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from .thresholds import StepThreshold

DECISION = np.dtype([("kind", "u1"), ("target", "<i4"), ("match", "<i8"), ("score", "<f4")])
"""`target` is the new label, or for SEPARATED a number from 2 within the old one.

`match` is the position of the image that is the evidence, or its index among the benchmarks' images, or -1.
"""
SEPARATED_NAME = re.compile(r"~[0-9]+$")


class Kind(IntEnum):
    """What was decided about an image. `ACTIONS_AND_REASONS` has its words in decisions.csv."""

    NONE = 0
    OUTLIER = 1
    RELABELLED = 2
    SEPARATED = 3
    DUPLICATE = 4
    MERGED = 5
    NOT_MERGED = 6
    OVERLAP = 7
    NEAR_OVERLAP = 8
    UNREADABLE = 9
    POOR = 10


ACTIONS_AND_REASONS = {
    Kind.OUTLIER: ("drop", "outlier"),
    Kind.RELABELLED: ("relabel", "outlier"),
    Kind.SEPARATED: ("relabel", "outlier"),
    Kind.DUPLICATE: ("drop", "duplicate"),
    Kind.MERGED: ("relabel", "same_person"),
    Kind.NOT_MERGED: ("keep", "same_person"),
    Kind.OVERLAP: ("drop", "overlap"),
    Kind.NEAR_OVERLAP: ("keep", "overlap"),
    Kind.UNREADABLE: ("drop", "unreadable"),
    Kind.POOR: ("keep", "poor"),
}
DROPPED = [kind for kind, (action, _) in ACTIONS_AND_REASONS.items() if action == "drop"]
OF_WHOLE_LABELS = Kind.MERGED, Kind.NOT_MERGED, Kind.OVERLAP, Kind.NEAR_OVERLAP
MATCH_IS_IN_BENCHMARK = Kind.OVERLAP, Kind.NEAR_OVERLAP


@dataclass(frozen=True)
class Decisions:
    """All that a cleaning has decided, and the thresholds that it went by."""

    rows: np.ndarray
    """A `DECISION` for each position."""
    typical: np.ndarray
    """For each label, the position of the image that fits it best, or -1."""
    thresholds: dict[str, StepThreshold]
    tar: float | None
    """The model's estimated true-accept rate on this data, at a false-accept rate of 0.01."""
    warnings: list[str]

    def new_identity(self, position: int, identity: str, identities: Sequence[str]) -> str:
        kind, target, _, _ = self.rows[position].item()
        if kind == Kind.SEPARATED:
            return f"{identity}~{target}"
        return identities[target] if target >= 0 else ""
