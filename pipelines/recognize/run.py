"""A whole face recognition run: from a config to a checked ONNX model."""

import logging
from dataclasses import dataclass
from pathlib import Path

from ..data.dataset import open_dataset
from ..evaluate.report import write_report
from ..export.onnx import export_onnx
from ..export.weights import MODEL_FILE, save_model
from ..runtime.errors import InputError
from ..runtime.job import Job
from ..train import run_folder
from ..train.loop import train
from ..train.trainer import micro_batch
from .config import FaceConfig
from .task import FaceTask

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    step: int
    loss: float | None
    """Of the last step that had a finite one."""
    val: dict[str, float]
    """Accuracy by the stem of each validation file."""
    skipped: int
    broken: int
    onnx: Path


def train_faces(config: FaceConfig, job: Job | None = None) -> Trained:
    """Train or resume, on all ranks of `job`, and write the model and the report to `config.out`."""
    job = job or Job()
    each = micro_batch(config.train, job.world_size) // job.world_size
    dataset = open_dataset(config.data.train, config.data.exclude)
    if dataset.num_classes < 2:
        raise InputError(
            "data.train: has one identity, so there is nothing to tell apart. Give at least two."
        )
    task = FaceTask(config, dataset, job)
    if each == 1 and any(name.endswith("running_mean") for name, _ in task.network.named_buffers()):
        raise InputError(
            "train.batch: leaves a rank one sample at a time, and BatchNorm needs two. Raise it."
        )
    if job.device.type == "cuda":
        task.check_device()

    with run_folder.claim(config.out, job):
        log.info(
            "Training %s on %s images of %s identities, on %d x %s.",
            config.model.name, f"{len(dataset):,}", f"{dataset.num_classes:,}",
            job.world_size, job.device.type,
        )  # fmt: skip
        progress = train(task, config, job)
        job.on_main(lambda: _write_results(task, config))
    return Trained(
        progress.step,
        progress.loss,
        progress.val,
        progress.skipped,
        progress.broken,
        config.out / "model.onnx",
    )


def _write_results(task: FaceTask, config: FaceConfig) -> None:
    save_model(task.network, config.model, config.out / MODEL_FILE)
    write_report(config.out)
    export_onnx(task.network, config.model, config.out / "model.onnx")
