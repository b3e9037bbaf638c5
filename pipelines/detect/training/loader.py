"""A detector's training batches, prefetched in threads. Each depends only on the seed and its position."""

import itertools
from collections.abc import Generator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ...data.loading.order import uniforms
from ...runtime.errors import Outage
from ...runtime.job import Job
from ...runtime.threads import decoding_threads, in_order
from ..networks.layers import network_input
from .config import DetectorConfig
from .crops import TrainingCrop, face_square, mosaic
from .matching import Targets
from .photos import Photos
from .rng import NUMBERS_PER_CROP, Rng


class DetectorBatch(NamedTuple):
    images: torch.Tensor
    targets: Targets
    broken: list[str]


def batches(
    photos: Photos, config: DetectorConfig, job: Job, batch: int, start: int
) -> Generator[DetectorBatch, None, None]:
    """Yield this rank's slice of every global batch of `batch` crops, from crop `start` on, without end."""
    data, local = config.data, batch // job.world_size
    make = face_square if config.model.name == "landmarks" else partial(mosaic, settings=data)
    patience = config.storage_patience(job)

    def crop(numbers: np.ndarray) -> TrainingCrop:
        try:
            return patience.retry_on_outage(lambda: make(photos, Rng(numbers)))
        except Outage:
            patience.give_up()
            raise

    def crops_from(first: int) -> list[TrainingCrop]:
        return [crop(each) for each in uniforms(config.seed, first + np.arange(local), NUMBERS_PER_CROP).T]

    def joined(parts: tuple[np.ndarray, ...]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(job.device)

    threads = decoding_threads(data.threads, job.device.type)
    made = in_order(crops_from, itertools.count(start + job.rank * local, batch), threads)
    try:
        for crops in made:
            pixels, boxes, landmarks, ignored, broken = zip(*crops, strict=True)
            image = joined(tuple(np.full(len(each), index) for index, each in enumerate(boxes)))
            targets = Targets(image, joined(boxes).float(), joined(landmarks).float(), joined(ignored))
            images = network_input(torch.from_numpy(np.stack(pixels)).to(job.device))
            yield DetectorBatch(images, targets, list(itertools.chain(*broken)))
    finally:
        patience.give_up()
        made.close()
