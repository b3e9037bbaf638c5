"""Checks that a candidate's step is the plain path's, up to what rounding explains.

No fixed tolerance does for that. Rounding moves activations across the kinks of ReLUs, and BatchNorm in a
fresh network magnifies it, so right gradients in bfloat16 are 1% from float32's in one network and 38% in
another. The yardstick is therefore measured: the plain path again, with its values rounded as much.
"""

import math
from typing import NamedTuple

import numpy as np

# Bits of mantissa. A GPU convolves float32 as TF32. A CPU differs only in the order of its long sums.
KEPT_BITS = {"bfloat16": 7, "float16": 10, "float32": 10}
KEPT_BITS_IN_CPU_FLOAT32 = 18
# What passes with no yardstick. Gradients that cross between ranks in bfloat16 are 0.4% off.
GRADIENT_FLOOR, LOSS_FLOOR = 0.02, 0.002
# A candidate rounds as often as the yardstick, but not at the same places.
HEADROOM = 2
# The true gradient of a bias before BatchNorm is 0, so a tensor counts as at least this share of the whole.
LEAST_SHARE = 0.05

Tensors = dict[str, np.ndarray]


class Gradients(NamedTuple):
    """A sketch of one step's gradients, for comparing two settings.

    Large tensors are projected at random, which keeps lengths and distances.
    """

    loss: float
    backbone: Tensors
    head: np.ndarray

    def gap(self, plain: "Gradients") -> float:
        """Return the backbone's distance from `plain`'s, as a share of that one's length."""
        return _gap(self.backbone, plain.backbone)


def departure(found: Gradients, plain: Gradients, rounded: Gradients | None = None) -> str | None:
    """Return how `found` differs from `plain`, if it is non-finite or further off than `rounded`."""
    rounded = rounded or plain
    # One number's own error can be near 0 by chance, so the gradients' says how much noise there is.
    allowed = (LOSS_FLOOR + rounded.gap(plain) / 50) * abs(plain.loss)
    if not abs(found.loss - plain.loss) <= allowed + HEADROOM * abs(rounded.loss - plain.loss):
        return f"its loss is {found.loss:.5g}, and the plain path's {plain.loss:.5g}"
    heads = ({"the head": each.head} for each in (found, plain, rounded))
    return _departure(found.backbone, plain.backbone, rounded.backbone) or _departure(*heads)


def _departure(found: Tensors, plain: Tensors, rounded: Tensors) -> str | None:
    noise, whole = _gap(rounded, plain), _length(*plain.values())
    for name, expected in plain.items():
        scale = max(_length(expected), LEAST_SHARE * whole)
        allowed = GRADIENT_FLOOR + HEADROOM * max(noise, _length(rounded[name] - expected) / scale)
        if not (gap := _length(found.get(name, 0) - expected) / scale) <= allowed:
            return f"the gradient of {name} is {gap:.0%} off, and rounding explains {allowed:.0%}"
    # Noise turns a gradient but hardly changes its length, so a wrong factor shows even in much noise.
    if not abs((ratio := _length(*found.values()) / whole) - 1) <= GRADIENT_FLOOR + noise / 4:
        return f"its gradient is {ratio:.2f} times as long as the plain path's"
    return None


def _gap(found: Tensors, plain: Tensors) -> float:
    return _length(*(found.get(name, 0) - each for name, each in plain.items())) / _length(*plain.values())


def _length(*tensors: np.ndarray) -> float:
    """Return the tensors' joint L2 norm. It is never 0, so that it can divide."""
    return math.sqrt(sum(np.square(tensor, dtype=np.float64).sum() for tensor in tensors)) or 1e-100
