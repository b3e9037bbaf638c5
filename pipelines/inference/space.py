"""A model's embedding space: whose embeddings can be compared with its own."""

import json
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ..models.files.metadata import SPACES_KEY
from .embedder import Embedder

SAME_SPACE = 0.995  # the cosine of two signatures. Another device or precision stays above it


def model_signature(embedder: Embedder) -> np.ndarray:
    """Return the embedding of a fixed pattern, which identifies a model in any file, device or precision.

    Galleries and cleaned sets store it, so the pattern must never change.
    """
    y, x, channel = np.ogrid[: embedder.side, : embedder.side, :3]
    waves = np.sin(7 * x / embedder.side + channel) * np.cos(11 * y / embedder.side + 2 * channel)
    raw = embedder.checked(embedder.raw([(128 + 100 * waves).astype(np.uint8)], flip=False), ["a pattern"])
    return raw[0] / np.linalg.norm(raw[0])


def spaces_of(embedder: Embedder) -> np.ndarray:
    """Return the model's signature, then those of the models that it was distilled or quantised from."""
    own = model_signature(embedder)[None]
    if embedder.preprocessing != embedder.stated:
        return own  # it was matched to the others with the preprocessing that it states
    with suppress(ValueError, KeyError, TypeError, RecursionError):  # most models inherit none
        return np.concatenate([own, np.array(json.loads(embedder.provenance)[SPACES_KEY], np.float32)])
    return own


def share_space(first: np.ndarray, second: np.ndarray | Sequence[Sequence[float]]) -> bool:
    """Whether any signature is among both."""
    return np.shape(first)[1] == np.shape(second)[1] and bool((np.inner(first, second) > SAME_SPACE).any())
