"""Every random choice of the loader, as a pure function of the seed and a sample's position in the run.

No state and no library's generator is involved, so a run resumes the same anywhere, at any world size.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from fractions import Fraction

import numpy as np

FEISTEL_ROUNDS = 12


class Purpose(IntEnum):
    ORDER = 1
    AUGMENT = 2
    REPLACE = 3


def sample_indices(seed: int, positions: np.ndarray, size: int) -> np.ndarray:
    """Return the image shown at each position. Every `size` positions are an epoch, with its own shuffle."""
    epochs, slots = np.divmod(positions, size)
    return _permute(slots, _keys(seed, Purpose.ORDER, epochs), size)


def shared_indices(
    seed: int, positions: np.ndarray, sizes: Sequence[int], shares: Sequence[float]
) -> np.ndarray:
    """Return the image shown at each position, where sets of these `sizes` get these `shares` of the samples.

    Each set takes evenly spaced positions from those that the sets before it left, so every batch has the
    same mix. It fills them from epochs of its own.
    """
    indices, rest, start = np.empty_like(positions), np.arange(len(positions)), 0
    for number, size in enumerate(sizes):
        share = (Fraction(shares[number]) / sum(map(Fraction, shares[number:]))).limit_denominator(1 << 31)
        periods, offsets = np.divmod(positions, share.denominator)  # so that no product overflows
        taken, remainders = np.divmod(offsets * share.numerator, share.denominator)
        taken += periods * share.numerator  # the set's samples before each position
        is_own = remainders + share.numerator >= share.denominator
        indices[rest[is_own]] = start + sample_indices(seed + (number << 32), taken[is_own], size)
        rest, positions, start = rest[~is_own], (positions - taken)[~is_own], start + size
    return indices


def replacements(seed: int, position: int, size: int, count: int) -> np.ndarray:
    """Return up to `count` different images to try, in turn, when the one at `position` is corrupt."""
    slots = np.arange(min(size, count))
    return _permute(slots, _keys(seed, Purpose.REPLACE, np.array([position])).repeat(len(slots)), size)


def uniforms(seed: int, positions: np.ndarray, count: int) -> np.ndarray:
    """Return `count` rows of random numbers in [0, 1), with one column per position."""
    keys = _keys(seed, Purpose.AUGMENT, positions)
    return (_mix(keys + np.arange(count, dtype=np.uint64)[:, None]) >> 11) * 2.0**-53


def _keys(seed: int, purpose: Purpose, counters: np.ndarray) -> np.ndarray:
    root = _mix(_mix(np.array([seed % 2**64], np.uint64)) + int(purpose))
    return _mix(root + counters.astype(np.uint64))


def _permute(slots: np.ndarray, keys: np.ndarray, size: int) -> np.ndarray:
    """Shuffle `range(size)` with a Feistel network on the smallest square that holds it.

    What lands outside the range goes through the network again.
    """
    side = math.isqrt(size - 1) + 1
    values, pending = slots.astype(np.uint64), np.arange(len(slots))
    while len(pending):
        high, low = np.divmod(values[pending], np.uint64(side))
        for round_keys in _mix(keys[pending] + np.arange(FEISTEL_ROUNDS, dtype=np.uint64)[:, None]):
            high, low = low, (high + (_mix(round_keys + low) >> 1)) % side
        values[pending] = high * side + low
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _mix(values: np.ndarray) -> np.ndarray:
    """Hash each value with one step of SplitMix64."""
    values = values + 0x9E3779B97F4A7C15
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31
