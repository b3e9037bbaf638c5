"""The functions that commands run on their ranks. Each imports its pipeline late, in the rank."""

from __future__ import annotations

import dataclasses
import json
from contextlib import closing
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..pipelines.runtime.hardware.device import Device
from ..pipelines.runtime.outages import Patience

if TYPE_CHECKING:
    from collections.abc import Callable, Generator
    from pathlib import Path

    from ..pipelines.data.photos.reading import Reading
    from ..pipelines.detect.training.config import DetectorConfig
    from ..pipelines.diagnostics.tune.trial import Measurement, Trial
    from ..pipelines.evaluate.benchmarks.options import Evaluation
    from ..pipelines.inference.options import ModelChoice
    from ..pipelines.inference.photo_reports import Report
    from ..pipelines.prepare.align.options import AlignOptions
    from ..pipelines.prepare.clean.options import CleanOptions
    from ..pipelines.recognize.config import FaceConfig
    from ..pipelines.runtime.job import Job


def plain(result: Any) -> dict[str, Any]:
    """Convert a dataclass to JSON's types, which another process can read without importing its module."""
    return json.loads(json.dumps(dataclasses.asdict(result), default=str))


def _on_gpus(job: Job, trains: bool = True) -> Job:
    if isinstance(job.device, Device):  # the job runs without torch
        return job
    from ..pipelines.runtime.gpus import require_gpus

    return require_gpus(job, trains=trains)


def train(config: FaceConfig, job: Job) -> dict[str, Any]:
    from ..pipelines.recognize.run import train_faces

    return plain(train_faces(config, _on_gpus(job)))


def train_detector(config: DetectorConfig, job: Job) -> dict[str, Any]:
    from ..pipelines.detect.training.run import train_detector

    return plain(train_detector(config, _on_gpus(job)))


def align(options: AlignOptions, job: Job) -> dict[str, Any]:
    from ..pipelines.prepare.align.run import align

    return plain(align(options, _on_gpus(job, trains=False)))


def clean(options: CleanOptions, job: Job) -> dict[str, Any]:
    from ..pipelines.prepare.clean.run import clean

    return plain(clean(options, _on_gpus(job, trains=False)))


def _stopping_with(job: Job, reading: Reading) -> Reading:
    return dataclasses.replace(reading, patience=Patience(job=job))


def inspect(paths: list[Path], reading: Reading, job: Job) -> dict[str, Any]:
    from ..pipelines.prepare.inspect import inspect_data

    return plain(inspect_data(paths, _stopping_with(job, reading), job))


def pack(paths: list[Path], out: Path, reading: Reading, folders: bool, job: Job) -> dict[str, Any]:
    from ..pipelines.prepare.pack import pack

    return plain(pack(paths, out, _stopping_with(job, reading), job, folders=folders))


def pack_pairs(file: Path, out: Path, images: Path | None, depth: int | None, job: Job) -> dict[str, Any]:
    from ..pipelines.prepare.pack_pairs import pack_pairs

    return job.on_main(lambda: plain(pack_pairs(file, out, images, depth)))


def embed(
    model: ModelChoice, path: Path, out: Path, root: Path | None, overwrite: bool, job: Job
) -> dict[str, Any]:
    from ..pipelines.inference.embed import embed

    return plain(embed(model, path, out, root, _on_gpus(job, trains=False), overwrite))


def enroll(model: ModelChoice, path: Path, gallery: Path, job: Job, **options: Any) -> dict[str, Any]:
    from ..pipelines.inference.gallery.enroll import enroll

    return plain(enroll(model, path, gallery, _on_gpus(job, trains=False), **options))


def rebuild(model: ModelChoice, path: Path | None, gallery: Path, job: Job, **options: Any) -> dict[str, Any]:
    from ..pipelines.inference.gallery.rebuild import rebuild

    return plain(rebuild(model, path, gallery, _on_gpus(job, trains=False), **options))


def detect(show: Callable[[Report], None], path: Path, job: Job, **options: Any) -> None:
    from ..pipelines.inference.find import find_faces

    _show_each(show, find_faces(path, job=_on_gpus(job, trains=False), **options), job)


def identify(
    show: Callable[[Report], None], model: ModelChoice, gallery: Path, path: Path, job: Job, **options: Any
) -> None:
    from ..pipelines.inference.gallery.identify import identify

    _show_each(show, identify(model, gallery, path, _on_gpus(job, trains=False), **options), job)


def _show_each(show: Callable[[Report], None], reports: Generator[Report, None, None], job: Job) -> None:
    with closing(reports):
        for report in reports:
            if job.is_main:
                show(report)


def evaluate(
    protocol: str, evaluation: Evaluation, arguments: tuple[object, ...], job: Job
) -> dict[str, Any]:
    name = "verify" if protocol == "verify" else "protocols"
    run = getattr(import_module(f"..pipelines.evaluate.benchmarks.{name}", __package__), protocol)
    return run(evaluation, _on_gpus(job, trains=False), *arguments).model_dump()


def bench_train(config: FaceConfig, steps: int, job: Job, **options: Any) -> dict[str, Any]:
    from ..pipelines.diagnostics.bench.train import bench_train

    return plain(bench_train(config, steps, _on_gpus(job), **options))


def trial(config: FaceConfig, trial: Trial, job: Job) -> Measurement:
    from ..pipelines.diagnostics.tune.measure import measure

    return measure(config, trial, _on_gpus(job))


def doctor(job: Job) -> list[dict[str, Any]]:
    from ..pipelines.diagnostics.doctor import examine

    return [plain(result) for result in examine(job)]
