"""The faces that are filed under a person, and seem to be somebody else's."""

import numpy as np

AGREEMENT, CLOSEST = 0.4, 0.75  # cosines within a majority. Above the second, it may be copies of one photo
FIT = 0.4  # of a majority's own cosine


def misfiled(embeddings: np.ndarray, contested: np.ndarray) -> np.ndarray:
    """Return which of one person's unit rows do not belong.

    A face must fit the majority, if that agrees. A `contested` one has another as prominent in its photo,
    and must be confirmed by the person's other faces.
    """
    everyone = np.ones(len(embeddings), bool)
    fits = _fits(embeddings, everyone)
    if len(embeddings) > 2:
        majority = np.isin(np.arange(len(fits)), np.argsort(-fits)[: len(fits) // 2 + 1])
        fits = _fits(embeddings, majority)
        if (agreement := np.median(fits[majority])) >= AGREEMENT:
            return fits < FIT * min(agreement, CLOSEST)
    return contested & (fits < FIT * CLOSEST)


def _fits(embeddings: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Each row's cosine with the sum of the other members, or 0 if there are none."""
    others = embeddings[members].sum(0) - embeddings * members[:, None]
    return np.einsum("ij,ij->i", embeddings, others) / np.maximum(np.linalg.norm(others, axis=1), 1e-6)
