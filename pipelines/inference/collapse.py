"""Detecting embedding collapse, in which all faces get nearly the same. Wrong preprocessing causes it."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from ..models.preprocessing import Preprocessing

log = logging.getLogger(__name__)

# Mean cosines. A MobileFaceNet gives 0.01 for strangers, 0.5 for synthetic faces and 0.76 for one person.
# With its input scaled twice all three are 0.999, and with unscaled bytes strangers get 0.67.
PARALLEL, ALIKE_STRANGERS = 0.9, 0.5
SYNTHETIC_FACES = 6


class ParallelCheck:
    """Watches for embeddings that are all alike. Photos may show one person, so synthetic faces decide."""

    def __init__(self) -> None:
        self._sum, self._count, self._done = np.zeros(1), 0, False
        self._synthetic: float | None = None

    def see(
        self, rows: np.ndarray, embed: Callable[[Sequence[np.ndarray]], np.ndarray], given: Preprocessing
    ) -> None:
        """Add the L2-normalised `rows` to those seen so far. `embed` maps crops to raw embeddings."""
        if self._done:
            return
        self._sum, self._count = self._sum + rows.sum(0, np.float64), self._count + len(rows)
        if self._count < 2 or not (cosine := mean_cosine(self._sum, self._count)) > PARALLEL:
            return
        self._done = True
        if self.confirms(cosine, embed):
            _warn(cosine, given)

    def confirms(self, cosine: float, embed: Callable[[Sequence[np.ndarray]], np.ndarray]) -> bool:
        """Whether the model has collapsed, given a `cosine` that is typical of real faces."""
        if cosine > PARALLEL and self._synthetic is None:
            from ..data.synthetic_photos import stranger_crops

            raw = embed(stranger_crops(SYNTHETIC_FACES))
            with np.errstate(all="ignore"):
                total = (raw / np.linalg.norm(raw, axis=1, keepdims=True)).sum(0)
            self._synthetic = mean_cosine(total, len(raw))
        return cosine > PARALLEL and (self._synthetic or 0) > PARALLEL


def collapse_message(given: Preprocessing) -> str:
    return (
        f"gives different faces nearly the same embedding. Its preprocessing, {given}, is wrong, or it is "
        "hardly trained. Check --mean, --std and --bgr."
    )


def wrong_guess_message(cosine: float, given: Preprocessing) -> str:
    return (
        f"gives different people a mean cosine of {cosine:.2f}, where about 0 is usual. So the preprocessing "
        f"that was assumed, {given}, is probably wrong. State its own with --mean, --std and --bgr."
    )


def mean_score(histogram: Sequence[float]) -> float:
    """Return the mean of scores from their fractions in equal bins from -1 to 1."""
    edges = np.linspace(-1, 1, len(histogram) + 1)
    return float(np.dot(histogram, (edges[:-1] + edges[1:]) / 2))


def warn_if_strangers_alike(histogram: Sequence[float], given: Preprocessing | None) -> None:
    """Warn if impostors score highly. `histogram` has their share in each bin from -1 to 1."""
    if (cosine := mean_score(histogram)) > ALIKE_STRANGERS:
        _warn(cosine, given)


def _warn(cosine: float, given: Preprocessing | None) -> None:
    log.warning(
        "The embeddings of different faces are %s: their mean cosine is %.2f, and about 0 is usual. "
        "The model's preprocessing is wrong, or it is hardly trained.%s",
        "nearly parallel" if cosine > PARALLEL else "much alike",
        cosine,
        f" It was given {given}. Check --mean, --std and --bgr." if given else "",
    )


def mean_cosine(total: np.ndarray, count: int) -> float:
    """The mean cosine over all pairs of `count` unit vectors, computed from their sum."""
    return float(total @ total - count) / (count * (count - 1))
