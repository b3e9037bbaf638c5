"""Pair verification of a model file, or of a backbone in training."""

from functools import partial
from pathlib import Path

import numpy as np
from torch import nn

from ..evaluate.protocols.pairs import PairSet, load_pairs, score_pairs
from ..inference.embed import embed_crops, open_embedder
from ..inference.embedder import torch_embedder
from ..metrics.verification import Verification
from ..models.files.weights import inference_copy
from ..models.settings import ModelSettings
from ..runtime.errors import Stopped
from ..runtime.job import Job
from ..runtime.outages import Patience
from ..runtime.threads import batched

BATCHES_BETWEEN_STOPS = 16


def verify_model(model: Path, file: Path, images: Path | None = None, *, flip: bool = True) -> Verification:
    embedder = open_embedder(model)
    pairs = load_pairs(file, images)
    return score_pairs(embed_crops(embedder, pairs.crops, flip=flip), pairs, flip=flip)


def embed_in_training(
    backbone: nn.Module, settings: ModelSettings, pairs: PairSet, job: Job, patience: Patience | None = None
) -> np.ndarray:
    """Call on every rank, with equal weights. Each embeds its share with a float32 copy of `backbone`."""
    embedder = torch_embedder(inference_copy(backbone.state_dict(), settings), settings, job.device)
    start, stop = (len(pairs.crops) * rank // job.world_size for rank in (job.rank, job.rank + 1))
    retry_on_outage = (patience or Patience(job=job)).retry_on_outage

    def embed_share() -> np.ndarray:
        pieces = [np.empty((0, embedder.dim), np.float32)]
        for number, crops in enumerate(
            batched(pairs.crops[start:stop], BATCHES_BETWEEN_STOPS * embedder.batch)
        ):
            if number and job.should_stop():
                raise Stopped("Stopped in validation.")
            pieces.append(retry_on_outage(partial(embed_crops, embedder, crops, flip=True, show=False)))
        return np.concatenate(pieces)

    return np.concatenate(job.on_all(embed_share))
