"""The checks of a run that need no ranks or devices, so that they can be made before it is queued."""

from contextlib import suppress

import torch

from ..checkpoints import history
from ..checkpoints.checkpoint import Checkpoint, Damaged
from ..data.dataset import Dataset
from ..evaluate.protocols.pairs import load_pairs
from ..runtime.errors import InputError
from ..train import run_folder
from ..train.trainer import check_batch_against, micro_batch
from .advice import has_batch_norm
from .arcface_run import ArcfaceRun
from .config import FaceConfig
from .distill.teacher import Teacher, require_same_teacher
from .fine_tuning import read_backbone
from .loss import build_loss
from .training_data import WITHOUT_LABELS, open_training_data


def check_run(config: FaceConfig, ranks: int) -> None:
    """Raise the `InputError` that the run would. It also leaves the data's index in the cache."""
    check_batch(config, ranks)
    dataset = open_training_data(config)
    check_identities(config, dataset)
    check_batch_against(len(dataset), config.train)
    build_loss(config.loss, config.train.total_steps(len(dataset)))
    for path in config.data.val:
        load_pairs(path)
    run_folder.check_usable(config, dataset.fingerprint, len(dataset))
    teacher = Teacher(config, torch.device("cpu")) if config.distill.teacher else None
    if folders := history.saved(config.out):
        with suppress(Damaged):  # the run takes an older one
            (newest := Checkpoint.open(folders[0])).verify(range(0))
            require_same_teacher(config, teacher, newest.shared())
    else:
        if config.init.model:
            read_backbone(config)
        if config.init.checkpoints:
            ArcfaceRun(config, dataset)


def check_batch(config: FaceConfig, ranks: int) -> None:
    if micro_batch(config.train, ranks) <= ranks and has_batch_norm(config.model):
        raise InputError(
            "train.batch: leaves one sample per rank in a micro-batch, and BatchNorm needs two. Raise it."
        )


def check_identities(config: FaceConfig, dataset: Dataset) -> None:
    if dataset.num_classes < 2 and not config.distill.alone:
        raise InputError(
            "data.train: has one identity, so there is nothing to tell apart. Give at least two. "
            + WITHOUT_LABELS
        )
