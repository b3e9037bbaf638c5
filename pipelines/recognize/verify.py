"""Pair verification of a backbone in training."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from ..evaluate.protocols.pairs import PairSet, are_reversed, embed_pairs, score_pairs
from ..inference.embedder import torch_embedder
from ..models.files.weights import inference_copy
from ..models.settings import ModelSettings
from ..runtime.errors import InputError
from ..runtime.hardware.precision import is_emulated, resolve_precision
from ..runtime.job import Job

log = logging.getLogger(__name__)


class ValidationNetwork:
    """The one copy of a backbone, on its device, with which a run embeds all its validation sets."""

    def __init__(self, settings: ModelSettings, precision: str, job: Job) -> None:
        self._settings, self._job = settings, job
        precision = resolve_precision(precision, job.device)
        self._precision = "float32" if is_emulated(precision, job.device) else precision
        self._copy: nn.Module | None = None

    def embed(
        self, state: Mapping[str, Tensor], sets: Mapping[str, PairSet], *, exact: bool
    ) -> dict[str, np.ndarray]:
        """Return each set's embeddings under the weights in `state`. All ranks call it, with equal weights.

        With `exact` it computes in float32, as the exported model does, and else in the training precision.
        """
        if not sets:
            return {}
        if self._copy is None:
            self._copy = inference_copy(state, self._settings)
        else:
            self._copy.load_state_dict(state)
        precision = "float32" if exact else self._precision
        return {name: self._embed_set(pairs, precision) for name, pairs in sets.items()}

    def _embed_set(self, pairs: PairSet, precision: str) -> np.ndarray:
        assert self._copy is not None
        try:
            return embed_pairs(
                torch_embedder(self._copy, self._settings, self._job.device, precision), pairs, self._job
            )
        except InputError:
            if precision != "float16":
                raise
            # While BatchNorm's statistics are young, a network can overflow in evaluation mode alone.
            return self._embed_set(pairs, "float32")


def as_meant(embeddings: np.ndarray, pairs: PairSet) -> PairSet:
    """Return a validation set, with its labels turned round if the embeddings show that they are reversed.

    That shows only once the network has learnt something, and a refusal would then end a long run.
    """
    if not are_reversed(pairs, score_pairs(embeddings, pairs, flip=True).auc):
        return pairs
    log.warning("%s: its labels are reversed, so 0 is read as one person. Correct the file.", pairs.file)
    return replace(pairs, same=~pairs.same)
