"""A whole detector run: from a config to weights."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...checkpoints import history
from ...checkpoints.checkpoint import NETWORK, Progress
from ...data.photos.image_set import SAMPLED_FILES
from ...models.files.replacing import keep_other_model
from ...report.page import write_report
from ...runtime.job import Job
from ...runtime.run_files import BEST, MODEL_FILE
from ...train import run_folder
from ...train.agreement import require_same_config, require_same_data
from ...train.caller import borrowed_process
from ...train.loop import train
from ..weights import inference_copy, save_network
from .config import DetectorConfig
from .task import DetectorTask, open_photos

log = logging.getLogger(__name__)

LOCAL_KEYS = {"out", "data.train", "data.images", "data.cache_mb", "data.threads", "model.init"}


@dataclass(frozen=True)
class TrainedDetector:
    step: int
    loss: float | None
    val: dict[str, float]
    """Scores on the held-out photos."""
    skipped: int
    broken: int
    model: Path


def train_detector(config: DetectorConfig, job: Job | None = None) -> TrainedDetector:
    """Train or resume, and write the model and the report to `config.out`.

    In a process group, every rank must call it.
    """
    with borrowed_process(job) as job:
        run_folder.require_free(config, job)
        require_same_config(config, LOCAL_KEYS, job)
        config.train.micro_batch(job.world_size)
        with job.failing_together():
            photos = open_photos(config, job)
        require_same_data(photos.fingerprint, job)
        config.train.check_batch_against(len(photos.training))
        task = DetectorTask(config, photos, job)
        if (init := config.model.init) and not job.on_main(lambda: history.saved(config.out)):
            job.on_all(lambda: task.start_from(init))
        log.info(
            "Training %s on %s photos, on %d x %s.",
            config.model.name, f"{task.samples_per_epoch:,}", job.world_size, job.device.type,
        )  # fmt: skip
        sources = [
            photo.path for photo in photos.training[:: max(1, task.samples_per_epoch // SAMPLED_FILES)]
        ]
        with run_folder.claim(config.out, job):
            progress = train(task, config, job, sources=sources)
            run_folder.write_results(config, job, lambda: _write_results(task, config, progress), sources)
    counts = progress.skipped, progress.broken
    return TrainedDetector(progress.step, progress.loss, progress.val, *counts, config.out / MODEL_FILE)


def check_run(config: DetectorConfig, ranks: int) -> None:
    """Check a config and its photos without training, and raise the `InputError` that the run would."""
    config.train.micro_batch(ranks)
    photos = open_photos(config)
    config.train.check_batch_against(len(photos.training))
    run_folder.check_usable(config, photos.fingerprint, len(photos.training))


def _write_results(task: DetectorTask, config: DetectorConfig, progress: Progress) -> None:
    states = {config.out / MODEL_FILE: task.network.state_dict()}
    if (best := history.best_checkpoint(config.out, progress)) and history.owns_best(config.out):
        states[config.out / BEST / MODEL_FILE] = best.read(NETWORK)
    for file, state in states.items():
        network = inference_copy(state, config.architecture())
        save_network(network, config.architecture(), file, check=partial(keep_other_model, file))
    write_report(config.out, replace=True)
