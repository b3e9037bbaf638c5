"""What can be checked of a face run without its ranks and devices, such as before it is queued."""

from ..data.dataset import open_dataset
from ..evaluate.pairs import load_pairs
from ..train.trainer import micro_batch
from .config import FaceConfig
from .task import build_loss


def check_run(config: FaceConfig, ranks: int) -> None:
    """Raise the `InputError` that the run would. It also leaves the data's index in the cache."""
    micro_batch(config.train, ranks)
    dataset = open_dataset(config.data.train, config.data.exclude)
    build_loss(config.loss, config.train.total_steps(len(dataset)))
    for path in config.data.val:
        load_pairs(path)
