"""A whole face recognition run: from a config to a checked ONNX model."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from ..checkpoints import history
from ..checkpoints.checkpoint import Checkpoint
from ..data.dataset import Dataset
from ..data.photos.images import CorruptImage, check_header
from ..data.stage import stage, stage_automatically
from ..models.files.metadata import trained_in
from ..models.files.onnx import export_onnx
from ..models.files.replacing import keep_other_model
from ..models.files.weights import save_model
from ..report.page import write_report
from ..runtime.errors import Outage
from ..runtime.job import Job
from ..runtime.progress import working
from ..runtime.run_files import MODEL_FILE, ONNX_FILE
from ..train import run_folder
from ..train.agreement import require_same_config, require_same_data
from ..train.batch_size import check_batch_against
from ..train.caller import borrowed_process
from ..train.events import Callback
from ..train.loop import train
from ..train.schedule import Schedule
from .config import FaceConfig
from .preflight import check_batch, check_identities
from .resources import check_resources, explaining_memory
from .task import FaceTask
from .training_data import open_training_data

log = logging.getLogger(__name__)

# What may differ from node to node.
LOCAL_KEYS = {
    "out", "data.train", "data.exclude", "data.stage", "data.loader", "data.threads",
    "head.workspace_mb", "init.model", "init.checkpoints", "distill.teacher",
}  # fmt: skip


@dataclass(frozen=True)
class Trained:
    step: int
    loss: float | None
    """The last finite loss."""
    val: dict[str, float]
    """Accuracy by the stem of each validation file."""
    skipped: int
    broken: int
    onnx: Path
    best: Path | None
    """The checkpoint with the best validation."""


def train_faces(config: FaceConfig, job: Job | None = None, *, callback: Callback | None = None) -> Trained:
    """Train or resume, and write the model and the report to `config.out`.

    In a process group, all its ranks call it, and rank 0's `callback` gets the events.
    """
    with borrowed_process(job) as job:
        run_folder.require_free(config, job)
        task = open_task(config, job)
        sources = task.dataset.sampled_files()
        if config.data.stage == "auto" and _samples_left(task, config, job) > len(task.dataset):
            stage_automatically(task.dataset, job, config.data.outage_seconds)  # or a copy would read more
        with run_folder.claim(config.out, job), explaining_memory(config, task.dataset.num_classes, job):
            progress = train(task, config, job, task.begin, callback, sources)
            run_folder.write_results(
                config, job, lambda: _write_results(task, config, progress.step), sources
            )
    best = history.best_folder(config.out, progress)
    if best and not best.exists():  # a damaged checkpoint took the run back past it
        best = None
    if best and best != history.folder_of(config.out, progress.step):
        log.info("An earlier checkpoint validated better than the last: %s", best)
    onnx = config.out / ONNX_FILE
    return Trained(progress.step, progress.loss, progress.val, progress.skipped, progress.broken, onnx, best)


def open_task(config: FaceConfig, job: Job) -> FaceTask:
    """On all ranks, check the config against the data and the devices. Nothing is written to `config.out`."""
    require_same_config(config, LOCAL_KEYS, job, {"data.val": [path.name for path in config.data.val]})
    check_batch(config, job.world_size)
    opened = cache(lambda: open_training_data(config, job))
    require_same_data(lambda: opened().fingerprint, job)
    dataset = opened()
    check_identities(config, dataset)
    check_batch_against(len(dataset), config.train)
    check_resources(config, dataset.num_classes, job)
    with explaining_memory(config, dataset.num_classes, job):
        task = FaceTask(config, dataset, job)
        if job.device.type == "cuda":
            task.check_device()
    if isinstance(config.data.stage, Path):
        stage(dataset, config.data.stage, job, config.data.outage_seconds)
    labels = "" if config.distill.alone else f" of {dataset.num_classes:,} identities"
    teacher = f" with the teacher {config.distill.teacher.name}" if config.distill.teacher else ""
    log.info(
        "Training %s%s on %s images%s, on %d x %s.",
        config.model.name, teacher, f"{len(dataset):,}", labels, job.world_size, job.device.type,
    )  # fmt: skip
    _notice_resizing(dataset, config.model.side)
    return task


def _samples_left(task: FaceTask, config: FaceConfig, job: Job) -> int:
    """Return how many samples the run has yet to read, or refuse it as its start would."""
    start = job.on_main(lambda: run_folder.check_usable(config, task.fingerprint, task.samples_per_epoch))
    schedule, batch = Schedule.of(config.train, task.samples_per_epoch, start), config.train.batch
    return schedule.steps_left(start, batch) * batch


@working("Exporting")
def _write_results(task: FaceTask, config: FaceConfig, step: int) -> None:
    provenance = trained_in(Checkpoint.open(history.folder_of(config.out, step)))
    weights, onnx = config.out / MODEL_FILE, config.out / ONNX_FILE
    try:
        save_model(task.network, config.model, weights, provenance, partial(keep_other_model, weights))
        for results in task.validation_results():
            results.keep_in(config.out)
        export_onnx(task.network, config.model, onnx, provenance, partial(keep_other_model, onnx))
    finally:  # a run that cannot be exported needs its report most
        write_report(config.out, replace=True)


def _notice_resizing(dataset: Dataset, side: int) -> None:
    with suppress(CorruptImage, Outage):  # the loader deals with both
        height, width = check_header(dataset.records(np.array([0]))[0].read())
        if (height, width) != (side, side):
            log.info(
                "The first crop is %dx%d. Crops are resized to model.side, %dx%d.", width, height, side, side
            )
