"""What to change in a run whose batch does not suit its GPUs."""

from collections.abc import Iterator

from ..models.settings import ModelSettings
from .config import FaceConfig

# The published recipes give a GPU 128 images. Half of that is a rule of thumb, not a measured edge.
MIN_IMAGES_PER_GPU, USUAL_IMAGES_PER_GPU = 64, 128


def has_batch_norm(model: ModelSettings) -> bool:
    from ..models.factories import skeleton  # it loads torch

    return any(name.endswith("running_mean") for name, _ in skeleton(model).named_buffers())


def small_batch_advice(config: FaceConfig, gpus: int) -> Iterator[str]:
    train = config.train
    own_batch, uneven = divmod(train.batch, train.accumulate * gpus)
    if uneven or own_batch >= MIN_IMAGES_PER_GPU:
        return
    harm = "much of each GPU is idle"
    if has_batch_norm(config.model):
        harm = f"BatchNorm's statistics, which each GPU computes separately, are noisy, and {harm}"
    batch = USUAL_IMAGES_PER_GPU * gpus * train.accumulate
    warmup = "" if train.warmup else " train.warmup=0.1"
    remedies = [f"start a new run with train.batch={batch} train.lr={train.rate_for(batch):g}{warmup}"]
    if train.accumulate > 1:
        remedies.insert(0, "lower train.accumulate")
    elif fewer := _most_gpus(train.batch, gpus):
        remedies.insert(0, f"use {fewer} GPU{'s' * (fewer > 1)}")
    parts = f" and train.accumulate={train.accumulate}" if train.accumulate > 1 else ""
    yield (
        f"train.batch={train.batch} is for all GPUs together: with {gpus}{parts}, each has only "
        f"{own_batch} images at a time. Below {MIN_IMAGES_PER_GPU}, {harm}. "
        f"To avoid that, {', or '.join(remedies)}."
    )


def _most_gpus(batch: int, gpus: int) -> int | None:
    counts = range(min(gpus, batch // MIN_IMAGES_PER_GPU), 0, -1)
    return next((count for count in counts if batch % count == 0), None)
