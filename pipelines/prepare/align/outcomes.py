"""A photo to align, and what can become of it: a crop, or a skip with its reason."""

from typing import NamedTuple

import numpy as np

from ...inference.cropping import Skip

NO_PERSON = Skip("no person", "it is in no identity's folder")


class Photo(NamedTuple):
    """A row of the plan."""

    number: int
    path: bytes
    """Relative to the root of the photos."""
    label: int | None
    points: bytes | None
    was_there: bool
    """Whether it existed when the photos were listed. If so, its absence later is an outage."""


class Encoded(NamedTuple):
    """A crop as it is stored, and the degrees by which its photo was turned upright."""

    jpeg: bytes
    turn: int = 0
    doubtful: bool = False


class Outcome(NamedTuple):
    """What became of one photo."""

    photo: Photo
    stamp: np.void
    """Its row of stamps.npy."""
    crop: Encoded | Skip
    is_new: bool
    """Whether it was aligned now, and not taken over from the set's earlier state."""
