"""The checks of a run that need no ranks or devices, so that they can be made before it is queued.

Only those that build or read a network import torch.
"""

from contextlib import suppress

from ..checkpoints import history
from ..checkpoints.checkpoint import SHARED, Checkpoint, Damaged
from ..data.dataset import Dataset
from ..runtime.errors import InputError
from ..runtime.outages import Patience
from ..train import run_folder
from .batch_advice import has_batch_norm
from .config import FaceConfig
from .head_settings import LossSettings
from .training_data import WITHOUT_LABELS, open_training_data, open_validation


def check_run(config: FaceConfig, ranks: int) -> int:
    """Raise the `InputError` that the run would, or return its identities. The data's index stays cached."""
    check_batch(config, ranks)
    dataset = open_training_data(config)
    check_data(config, dataset)
    if not is_usual(config.loss):
        from .loss import build_loss

        build_loss(config.loss, config.train.total_steps(len(dataset)))
    open_validation(config, Patience(0))
    run_folder.check_usable(config, dataset.fingerprint, len(dataset))
    if config.distill.teacher or config.init.model or config.init.checkpoints or history.saved(config.out):
        _check_weights(config, dataset)
    return dataset.num_classes


def is_usual(loss: LossSettings) -> bool:
    """Return whether the loss is sure to build in silence, so that trying it would be a waste."""
    return loss.margin in ("none", "am", "arc", "adaface") and 0 <= (loss.m or 0) <= 1 and not loss.unused()


def _check_weights(config: FaceConfig, dataset: Dataset) -> None:
    """Check the teacher, and what the run starts or resumes from."""
    import torch

    from .arcface_run import ArcfaceRun
    from .distill.teacher import Teacher, require_same_teacher
    from .fine_tuning import read_backbone

    teacher = Teacher(config, torch.device("cpu")) if config.distill.teacher else None
    if teacher:
        teacher.require_no_collapse(dataset, Patience(0))
    if folders := history.saved(config.out):
        with suppress(Damaged):  # the run takes an older one
            require_same_teacher(config, teacher, Checkpoint.open_verified(folders[0]).read(SHARED))
    else:
        if config.init.model:
            read_backbone(config)
        if config.init.checkpoints:
            ArcfaceRun(config, dataset)


def check_batch(config: FaceConfig, ranks: int) -> None:
    if config.train.micro_batch(ranks) <= ranks and has_batch_norm(config.model):
        raise InputError(
            "train.batch: leaves one sample per rank in a micro-batch, and BatchNorm needs two. Raise it."
        )


def check_data(config: FaceConfig, dataset: Dataset) -> None:
    """Refuse data with too few identities, an empty set that has a share, or far less than a batch."""
    if dataset.num_classes < 2 and not config.distill.alone:
        raise InputError(
            "data.train: has one identity, so there is nothing to tell apart. Give at least two. "
            + WITHOUT_LABELS
        )
    if config.data.shares and (empty := [each.source.path for each in dataset.sets if not each.size]):
        raise InputError(
            f"data.shares: gives a share to {empty[0]}, of which data.exclude leaves no image. "
            "Take that set and its weight out."
        )
    config.train.check_batch_against(len(dataset))
