"""A whole face recognition run: from a config to a checked ONNX model."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..checkpoints import history
from ..checkpoints.checkpoint import NETWORK, Checkpoint
from ..data.dataset import Dataset
from ..data.photos.images import CorruptImage, check_header
from ..data.stage import stage, stage_automatically
from ..models.files.metadata import trained_in
from ..models.files.onnx import export_onnx
from ..models.files.replacing import keep_other_model
from ..models.files.weights import inference_copy, save_model
from ..report.page import write_report
from ..runtime.errors import Outage
from ..runtime.job import Job
from ..runtime.progress import working
from ..runtime.run_files import BEST, MODEL_FILE, ONNX_FILE
from ..train import run_folder
from ..train.agreement import require_same_config, require_same_data
from ..train.caller import borrowed_process
from ..train.events import Callback
from ..train.loop import train
from ..train.schedule import Schedule
from .config import FaceConfig
from .preflight import check_batch, check_data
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
    best_onnx: Path | None = None
    """Its exported model."""
    ended_early: bool = False
    """Whether `train.patience` ended the run."""


def train_faces(config: FaceConfig, job: Job | None = None, *, callback: Callback | None = None) -> Trained:
    """Train or resume, and write the model and the report to `config.out`.

    In a process group, all its ranks call it, and rank 0's `callback` gets the events.
    """
    with borrowed_process(job) as job:
        run_folder.require_free(config, job)
        task = open_task(config, job)
        task.check_teacher()
        sources = task.dataset.sampled_files()
        if config.data.stage == "auto" and _samples_left(task, config, job) > len(task.dataset):
            stage_automatically(task.dataset, job, config.data.outage_seconds)  # or a copy would read more
        with run_folder.claim(config.out, job), explaining_memory(config, task.dataset.num_classes, job):
            progress = train(task, config, job, callback, sources)
            best = job.on_main(partial(history.best_checkpoint, config.out, progress))
            exported = best if best and job.on_main(partial(history.owns_best, config.out)) else None
            run_folder.write_results(
                config, job, partial(_write_results, task, config, progress.step, exported), sources
            )
    return Trained(
        **progress.model_dump(include={"step", "loss", "val", "skipped", "broken", "ended_early"}),
        onnx=config.out / ONNX_FILE,
        best=best.folder if best else None,
        best_onnx=config.out / BEST / ONNX_FILE if exported else None,
    )


def open_task(config: FaceConfig, job: Job) -> FaceTask:
    """On all ranks, check the config against the data and the devices. Nothing is written to `config.out`."""
    require_same_config(config, LOCAL_KEYS, job, {"data.val": [path.name for path in config.data.val]})
    check_batch(config, job.world_size)
    with job.failing_together():
        dataset = open_training_data(config, job)
    require_same_data(dataset.fingerprint, job)
    check_data(config, dataset)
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
    _log_shares(config, dataset)
    _log_if_crops_are_resized(dataset, config.model.side)
    return task


def _samples_left(task: FaceTask, config: FaceConfig, job: Job) -> int:
    """Return how many samples the run has yet to read, or refuse it as its start would."""
    start = job.on_main(lambda: run_folder.check_usable(config, task.fingerprint, task.samples_per_epoch))
    schedule, batch = Schedule.of(config.train, task.samples_per_epoch, start), config.train.batch
    return schedule.steps_left(start, batch) * batch


@working("Exporting")
def _write_results(task: FaceTask, config: FaceConfig, step: int, best: Checkpoint | None) -> None:
    models = [(config.out, task.network, trained_in(Checkpoint.open(history.folder_of(config.out, step))))]
    if best:
        models.append((config.out / BEST, inference_copy(best.read(NETWORK), config.model), trained_in(best)))

    def write_each(write: Callable[..., object], name: str) -> None:
        for folder, network, provenance in models:
            write(network, config.model, folder / name, provenance, partial(keep_other_model, folder / name))

    try:
        write_each(save_model, MODEL_FILE)
        for results in task.validation_results():
            results.keep_in(config.out)
        write_each(export_onnx, ONNX_FILE)
    finally:  # a run that cannot be exported needs its report most
        write_report(config.out, replace=True)


def _log_shares(config: FaceConfig, dataset: Dataset) -> None:
    """Say how often `data.shares` repeats each set, since a small one is soon learnt by heart."""
    samples = config.train.total_steps(len(dataset)) * config.train.batch
    for path, each, weight in zip(dataset.paths, dataset.sets, config.data.shares, strict=False):
        share = weight / sum(config.data.shares)
        text = "%s gives %.3g%% of the samples, so the run shows each of its %s images about %.1f times."
        log.info(text, path, 100 * share, f"{each.size:,}", samples * share / each.size)


def _log_if_crops_are_resized(dataset: Dataset, side: int) -> None:
    with suppress(CorruptImage, Outage):  # the loader deals with both
        height, width = check_header(dataset.record(0).read())
        if (height, width) != (side, side):
            log.info(
                "The first crop is %dx%d. Crops are resized to model.side, %dx%d.", width, height, side, side
            )
