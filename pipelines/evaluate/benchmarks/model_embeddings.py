"""A model's embeddings of a benchmark's images, computed across ranks and cached."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...data.photos.image_set import ImageSet
from ...inference.extraction import Extractor, embed_images, move_up, warn_of_sizes
from ...inference.opening import embedding_key, open_embedder, same_on_all_ranks
from ...inference.passes import lasting_cache, missing_images
from ...runtime.job import Job
from .options import Evaluation


class ModelEmbeddings:
    """A model as the source of embeddings. Every rank makes the same calls, and receives all rows."""

    def __init__(self, evaluation: Evaluation, job: Job) -> None:
        model, flip = same_on_all_ranks(evaluation.model, job), evaluation.flip
        self.embedder = open_embedder(
            model, job.device, precision=evaluation.precision, **vars(evaluation.overrides)
        )
        self.dim = self.embedder.dim
        self.note = f"{'With' if flip else 'Without'} flip fusion"
        self._job, self._extractor = job, Extractor(self.embedder, flip=flip)
        self._cache = lasting_cache(embedding_key(self.embedder, flip)) if evaluation.cache else None

    def raw(self, images: ImageSet, mentions: Sequence[int] | np.ndarray = ()) -> np.ndarray:
        return self.distractors(images, np.ones(len(images), bool))

    def distractors(self, images: ImageSet, wanted: np.ndarray) -> np.ndarray:
        """Return the wanted rows. The others are embedded too, so that one cache serves with and without."""
        missing = missing_images(images, self._job)
        needed = [images.describe(at) for at in missing if wanted[at]]
        images.refuse(needed, "are missing. Restore them, or name their folder with --images.")
        present = replace(images, missing={int(images.rows[at]) for at in missing})
        found = embed_images(self._extractor, present, self._job, self._cache)
        found.require_all(but=np.flatnonzero(~wanted))
        warn_of_sizes(int(found.facts["unusual"].sum()), len(images))
        return move_up(found.raw, np.flatnonzero(wanted))
