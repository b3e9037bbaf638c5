"""The data set of a face run."""

from ..data.dataset import Dataset, open_dataset
from ..runtime.job import Job
from .config import FaceConfig


def open_training_data(config: FaceConfig, job: Job | None = None) -> Dataset:
    """It holds no collective."""
    return open_dataset(config.data.train, config.data.exclude)
