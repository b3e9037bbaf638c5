"""What commands run on their ranks. Training is imported late, in the rank, since that loads torch."""

from __future__ import annotations

import json
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict, is_dataclass, replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..pipelines.data.photos.reading import Reading
from ..pipelines.runtime.hardware.device import Device
from ..pipelines.runtime.outages import Patience
from .distributed.launch import launch

if TYPE_CHECKING:
    from ..pipelines.detect.training.config import DetectorConfig
    from ..pipelines.diagnostics.tune.trial import Measurement, Trial
    from ..pipelines.evaluate.benchmarks.options import Evaluation
    from ..pipelines.recognize.config import FaceConfig
    from ..pipelines.runtime.job import Job


def plain(result: object) -> Any:
    """Convert a result to JSON's types, which another process can read without importing its module."""

    def convert(value: Any) -> object:
        return asdict(value) if is_dataclass(value) and not isinstance(value, type) else str(value)

    return json.loads(json.dumps(result, default=convert))


def on_ranks(work: Callable[..., Any], nproc: int, *, needs_torch: bool = False, trains: bool = False) -> Any:
    """Call `work(job=...)` on each rank, after checking its GPU, and return the `plain` result."""
    return launch(partial(_on_rank, work, trains), nproc, needs_torch=needs_torch or trains)


def _on_rank(work: Callable[..., Any], trains: bool, job: Job) -> Any:
    return plain(work(job=_on_gpus(job, trains)))


def _on_gpus(job: Job, trains: bool) -> Job:
    if isinstance(job.device, Device):  # the job runs without torch
        return job
    from ..pipelines.runtime.gpus import require_gpus

    return require_gpus(job, trains=trains)


def show_each(
    show: Callable[[Any], None], reports: Callable[..., Generator[Any, None, None]], job: Job
) -> None:
    """Show each photo's report on rank 0, as it comes."""
    with closing(reports(job=job)) as each:
        for report in each:
            if job.is_main:
                show(report)


def scan(work: Callable[[Reading, Job], object], reading: Reading, job: Job) -> Any:
    """Run `inspect` or `pack`, which need no GPU, and stop waiting for storage when the job must stop."""
    return plain(work(replace(reading, patience=Patience(job=job)), job))


def on_main(work: Callable[[], object], job: Job) -> Any:
    return plain(job.on_main(work))


def evaluate(protocol: str, evaluation: Evaluation, arguments: tuple[object, ...], job: Job) -> object:
    name = "verify" if protocol == "verify" else "protocols"
    run = getattr(import_module(f"..pipelines.evaluate.benchmarks.{name}", __package__), protocol)
    return run(evaluation, job, *arguments).model_dump()


def train(config: FaceConfig, job: Job) -> object:
    from ..pipelines.recognize.run import train_faces

    return train_faces(config, job)


def train_detector(config: DetectorConfig, job: Job) -> object:
    from ..pipelines.detect.training.run import train_detector

    return train_detector(config, job)


def bench_train(config: FaceConfig, steps: int, job: Job, **options: Any) -> object:
    from ..pipelines.diagnostics.bench.train import bench_train

    return bench_train(config, steps, job, **options)


def trial(config: FaceConfig, trial: Trial, job: Job) -> Measurement:
    from ..pipelines.diagnostics.tune.measure import measure

    return measure(config, trial, _on_gpus(job, trains=True))


def doctor(job: Job) -> list[dict[str, Any]]:
    from ..pipelines.diagnostics.doctor import examine

    return plain(examine(job))
