"""A detector's training batches, prefetched in threads. Each depends only on the seed and its position."""

import itertools
import threading
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ...data.loading.order import uniforms
from ...runtime.errors import Outage
from ...runtime.job import Job
from ...runtime.outages import OUTAGE_SECONDS, Patience
from ...runtime.threads import in_order
from ..networks.layers import network_input
from .crops import TrainingCrop
from .matching import Targets
from .rng import NUMBERS_PER_CROP, Rng


class DetectorBatch(NamedTuple):
    images: torch.Tensor
    targets: Targets
    broken: list[str]


def batches(
    make: Callable[[Rng], TrainingCrop],
    job: Job,
    *,
    threads: int,
    seed: int,
    batch: int,
    start: int,
    outage_seconds: float = OUTAGE_SECONDS,
) -> Generator[DetectorBatch, None, None]:
    """Yield this rank's slice of every global batch of `batch` crops, from crop `start` on, without end."""
    local = batch // job.world_size
    closed = threading.Event()  # then no thread waits for the storage any longer
    patience = Patience(
        outage_seconds, replace(job, should_stop=lambda: closed.is_set() or job.should_stop())
    )

    def crop(numbers: np.ndarray) -> TrainingCrop:
        try:
            return patience.retry_on_outage(lambda: make(Rng(numbers)))
        except Outage:
            closed.set()
            raise

    def crops_from(first: int) -> list[TrainingCrop]:
        return [crop(each) for each in uniforms(seed, first + np.arange(local), NUMBERS_PER_CROP).T]

    def joined(parts: tuple[np.ndarray, ...]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(job.device)

    made = in_order(crops_from, itertools.count(start + job.rank * local, batch), threads)
    try:
        for crops in made:
            pixels, boxes, landmarks, ignored, broken = zip(*crops, strict=True)
            image = joined(tuple(np.full(len(each), index) for index, each in enumerate(boxes)))
            targets = Targets(image, joined(boxes).float(), joined(landmarks).float(), joined(ignored))
            images = network_input(torch.from_numpy(np.stack(pixels)).to(job.device))
            yield DetectorBatch(images, targets, list(itertools.chain(*broken)))
    finally:
        closed.set()
        made.close()
