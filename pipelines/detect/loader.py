"""A detector's training batches, made ahead in threads. Each depends only on the seed and its position."""

import itertools
from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np
import torch

from ..data.order import uniforms
from ..runtime.job import Job
from ..runtime.threads import in_order
from .crops import NUMBERS_A_CROP, Crop, Dice
from .layers import network_input
from .matching import Targets


class Batch(NamedTuple):
    images: torch.Tensor
    targets: Targets
    broken: list[str]


def batches(
    make: Callable[[Dice], Crop], job: Job, *, threads: int, seed: int, batch: int, start: int
) -> Generator[Batch, None, None]:
    """This rank's slice of every global batch of `batch` crops, from crop `start` on, without end."""
    local = batch // job.world_size

    def crops_from(first: int) -> list[Crop]:
        return [make(Dice(each)) for each in uniforms(seed, first + np.arange(local), NUMBERS_A_CROP).T]

    def joined(parts: tuple[np.ndarray, ...]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(job.device)

    for crops in in_order(crops_from, itertools.count(start + job.rank * local, batch), threads):
        pixels, boxes, landmarks, ignored, broken = zip(*crops, strict=True)
        image = joined(tuple(np.full(len(each), index) for index, each in enumerate(boxes)))
        targets = Targets(image, joined(boxes).float(), joined(landmarks).float(), joined(ignored))
        images = network_input(torch.from_numpy(np.stack(pixels)).to(job.device))
        yield Batch(images, targets, list(itertools.chain(*broken)))
