"""Pair verification of a model file, or of a backbone in training."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..evaluate.protocols.pairs import PairSet, load_pairs, score_pairs
from ..inference.embed import embed_crops, open_embedder
from ..inference.embedder import torch_embedder
from ..metrics.verification import Verification
from ..models.files.weights import inference_copy
from ..models.settings import ModelSettings
from ..runtime.errors import InputError, Stopped
from ..runtime.hardware.precision import compute_dtype, has_bfloat16
from ..runtime.job import Job
from ..runtime.outages import Patience
from ..runtime.threads import batched

BATCHES_BETWEEN_STOPS = 16


def verify_model(model: Path, file: Path, images: Path | None = None, *, flip: bool = True) -> Verification:
    embedder = open_embedder(model)
    pairs = load_pairs(file, images)
    return score_pairs(embed_crops(embedder, pairs.crops, flip=flip), pairs, flip=flip)


class ValidationNetwork:
    """The one copy of a backbone, on its device, with which a run embeds all its validation sets."""

    def __init__(
        self, settings: ModelSettings, precision: str, job: Job, patience: Patience | None = None
    ) -> None:
        self._settings, self._job, self._patience = settings, job, patience or Patience(job=job)
        self._precision = _fast_precision(precision, job.device)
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
        return {
            name: np.concatenate(self._job.on_all(partial(self._embed_share, pairs, precision)))
            for name, pairs in sets.items()
        }

    def _embed_share(self, pairs: PairSet, precision: str) -> np.ndarray:
        assert self._copy is not None
        job, embedder = self._job, torch_embedder(self._copy, self._settings, self._job.device, precision)
        start, stop = (len(pairs.crops) * rank // job.world_size for rank in (job.rank, job.rank + 1))
        stretches = batched(pairs.crops[start:stop], BATCHES_BETWEEN_STOPS * embedder.batch)
        pieces = [np.empty((0, embedder.dim), np.float32)]
        try:
            for number, crops in enumerate(stretches):
                if number and job.should_stop():
                    raise Stopped("Stopped in validation.")
                embed = partial(embed_crops, embedder, crops, flip=True, show=False)
                pieces.append(self._patience.retry_on_outage(embed))
        except InputError:
            if precision != "float16":
                raise
            # While BatchNorm's statistics are young, a network can overflow in evaluation mode alone.
            return self._embed_share(pairs, "float32")
        return np.concatenate(pieces)


def _fast_precision(training_precision: str, device: torch.device) -> str:
    """Return the training precision by name, or float32 where the device would only emulate that."""
    dtype = compute_dtype(training_precision, device)
    is_native = has_bfloat16(device) if dtype == torch.bfloat16 else device.type == "cuda"
    return str(dtype).removeprefix("torch.") if is_native else "float32"
