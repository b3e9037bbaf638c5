"""The work that commands hand to their ranks. Only a rank imports what the work needs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .output import plain

if TYPE_CHECKING:
    from ..pipelines.align.options import AlignOptions
    from ..pipelines.detect.config import DetectorConfig
    from ..pipelines.recognize.config import FaceConfig
    from ..pipelines.recognize.evaluation import Evaluation
    from ..pipelines.runtime.job import Job
    from ..pipelines.tune.trial import Measurement, Trial


def _on_gpus(job: Job, trains: bool = True) -> Job:
    from ..pipelines.runtime.gpus import require_gpus

    return require_gpus(job, trains=trains)


def train(config: FaceConfig, job: Job) -> dict[str, Any]:
    from ..pipelines.recognize.run import train_faces

    return plain(train_faces(config, _on_gpus(job)))


def train_detector(config: DetectorConfig, job: Job) -> dict[str, Any]:
    from ..pipelines.detect.run import train_detector

    return plain(train_detector(config, _on_gpus(job)))


def align(options: AlignOptions, job: Job) -> dict[str, Any]:
    from ..pipelines.align.run import align

    return plain(align(options, _on_gpus(job, trains=False)))


def evaluate(
    protocol: str, evaluation: Evaluation, arguments: tuple[object, ...], job: Job
) -> dict[str, Any]:
    from ..pipelines.recognize import benchmarks

    _on_gpus(job, trains=False)
    return getattr(benchmarks, protocol)(evaluation, job, *arguments).model_dump()


def bench_train(config: FaceConfig, steps: int, job: Job, **options: Any) -> dict[str, Any]:
    from ..pipelines.bench.train import bench_train

    return plain(bench_train(config, steps, _on_gpus(job), **options))


def trial(config: FaceConfig, trial: Trial, job: Job) -> Measurement:
    from ..pipelines.tune.measure import measure

    return measure(config, trial, _on_gpus(job))


def doctor(job: Job) -> list[dict[str, Any]]:
    from ..pipelines.bench.doctor import examine

    return [plain(finding) for finding in examine(job)]
