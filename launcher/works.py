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


def train(config: FaceConfig, job: Job) -> dict[str, Any]:
    from ..pipelines.recognize.run import train_faces

    return plain(train_faces(config, job))


def train_detector(config: DetectorConfig, job: Job) -> dict[str, Any]:
    from ..pipelines.detect.run import train_detector

    return plain(train_detector(config, job))


def align(options: AlignOptions, job: Job) -> dict[str, Any]:
    from ..pipelines.align.run import align

    return plain(align(options, job))


def evaluate(
    protocol: str, evaluation: Evaluation, arguments: tuple[object, ...], job: Job
) -> dict[str, Any]:
    from ..pipelines.recognize import benchmarks

    return getattr(benchmarks, protocol)(evaluation, job, *arguments).model_dump()


def bench_train(config: FaceConfig, steps: int, job: Job) -> dict[str, Any]:
    from ..pipelines.bench.train import bench_train

    return plain(bench_train(config, steps, job))


def doctor(job: Job) -> list[dict[str, Any]]:
    from ..pipelines.bench.doctor import examine

    return [plain(finding) for finding in examine(job)]
