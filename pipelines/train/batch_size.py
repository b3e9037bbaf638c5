"""Checks of `train.batch` against the ranks and the data."""

from ..runtime.errors import InputError
from .settings import TrainSettings

MAX_EPOCHS_PER_STEP, LARGE_BATCH = 10, 8192


def micro_batch(settings: TrainSettings, world_size: int) -> int:
    """Return the global size of one micro-batch."""
    parts = settings.accumulate * world_size
    if settings.batch % parts:
        raise InputError(
            f"train.batch: {settings.batch} samples do not split evenly over {world_size} ranks and "
            f"{settings.accumulate} micro-batches. Use a multiple of {parts}, or another world size."
        )
    return settings.batch // settings.accumulate


def check_batch_against(images: int, settings: TrainSettings) -> None:
    """Refuse a huge batch that repeats the data many times. A usual one may exceed a small trial set."""
    if settings.batch > max(MAX_EPOCHS_PER_STEP * images, LARGE_BATCH):
        raise InputError(
            f"train.batch: {settings.batch:,} would show each of the {images:,} images of data.train "
            f"{settings.batch // images:,} times in one step. Lower it, or give more data."
        )
