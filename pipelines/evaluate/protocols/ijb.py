"""IJB-B and IJB-C (Whitelam et al. 2017, Maze et al. 2018), 1:1: pairs of templates of photos and videos."""

import numpy as np

from ...metrics import comparing
from ...metrics.roc import Impostors, Rule, operating_point
from ...metrics.tiles import Scorer
from ...report.results import Curves, Results
from ...runtime.errors import InputError
from ...runtime.job import Job
from ..formats.ijb_lists import Ijb

FARS, HEADLINE_FAR = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1), 1e-4


def score_ijb(
    raw: np.ndarray,
    ijb: Ijb,
    job: Job,
    *,
    lengths: bool = True,
    detector: bool = True,
    rule: Rule = "nearest",
) -> Results:
    """Score template pairs. An image weighs by its L2 norm if `lengths`, and its face score if `detector`."""
    weights = ijb.scores if detector else np.ones(len(raw))
    templates = _templates(raw, weights if lengths else weights / np.linalg.norm(raw, axis=1), ijb)
    (left, first), (right, second) = (_used(side, len(templates)) for side in ijb.pairs.T)
    scorer, pairs = Scorer(len(left), len(right), job), np.column_stack([first, second])
    scores = comparing.listed(scorer, templates[left], templates[right], pairs)
    genuine, impostors = scores[ijb.same], Impostors.of(scores[~ijb.same])
    points = {far: operating_point(genuine, impostors, far, rule) for far in FARS}
    weighted = " and ".join(["embedding norm"] * lengths + ["detector score"] * detector)
    return Results(
        name=ijb.name,
        figures={
            "accuracy": points[HEADLINE_FAR].tar,
            "lengths": lengths,
            "detector": detector,
            "rule": rule,
        },
        headlines={"TAR at FAR 1e-4": points[HEADLINE_FAR].tar},
        notes=[
            f"{len(templates):,} templates of {len(raw):,} images, weighted by {weighted or 'nothing'}",
            f"Thresholds by the {rule} rule",
        ],
        curves=Curves.of(genuine, impostors, list(points.values())),
    )


def _templates(raw: np.ndarray, weights: np.ndarray, ijb: Ijb) -> np.ndarray:
    """Return each template as the sum of its media's means, so that a video counts as one photo."""
    from scipy.sparse import csr_array  # slow to import, and the other protocols do without it

    both = np.column_stack([ijb.templates, ijb.media])
    _, medium, sizes = np.unique(both, axis=0, return_inverse=True, return_counts=True)
    shares = (weights / sizes[medium.ravel()]).astype(np.float32)
    sums = csr_array((shares, (ijb.templates, np.arange(len(raw))))) @ raw
    norms = np.linalg.norm(sums, axis=1, keepdims=True)
    if not norms.all():
        name = ijb.names[int(np.argmax(ijb.templates == norms.argmin()))]
        raise InputError(
            f"The template of {name} sums to zero. Correct its scores, or add --no-detector-score."
        )
    return sums / norms


def _used(templates: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values and the inverse, as np.unique does, without sorting millions of pairs."""
    used = np.bincount(templates, minlength=count) > 0
    return np.flatnonzero(used), (used.cumsum(dtype=np.int32) - 1)[templates]
