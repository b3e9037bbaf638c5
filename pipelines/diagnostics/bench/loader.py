"""The two loaders beside bare decoding on the same images, and with slow storage."""

import statistics
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

import cv2
import numpy as np

from ...data.dataset import Dataset
from ...data.loading.loader import Batch
from ...data.photos.images import CorruptImage
from ...data.settings import has_dali
from ...recognize.config import FaceConfig
from ...recognize.task import training_batches
from ...recognize.training_data import open_training_data
from ...runtime.job import Job
from ...runtime.progress import working
from ...runtime.threads import decoding_threads
from .. import meters
from .interpreter_lock import can_measure, locked_out_seconds, spare_core
from .slow_storage import LATENCY, with_latency

ROUNDS = 5
WARM_UP_BATCHES = 10
BATCH = 128
LOCKED_BATCHES = 16  # a round. Beside a spinning thread they come slowly


@dataclass(frozen=True)
class LoaderBench:
    threads: int
    images_per_second: dict[str, float]
    """The median of rounds in which the loaders take turns."""
    interpreter_ms: dict[str, float | None]
    """For how long a batch keeps the interpreter lock from training. It needs Linux and two idle cores."""


def bench_loader(config: FaceConfig, images: int = 10_000) -> LoaderBench:
    """Time the loaders with a config's data, augmentation and threads, on about so many images a round."""
    dataset, job = open_training_data(config), Job()
    threads, count = decoding_threads(config.data.threads, job.device.type), -(-images // BATCH)
    names = ["dali", "torch"] if has_dali() else ["torch"]
    storages = {"": dataset, f", {1000 * LATENCY:g} ms per read": with_latency(dataset)}
    rates: dict[str, Callable[[], float]] = {
        name + note: partial(_loader_rate, name, storage, config, job, count)
        for name in names
        for note, storage in storages.items()
    }
    rates["bare decoding"] = partial(_bare_rate, _some_files(dataset), threads, job, count)
    with working("Timing the loaders"):
        rounds = [{name: rate() for name, rate in rates.items()} for _ in range(ROUNDS)]
        return LoaderBench(
            threads,
            {name: statistics.median(each[name] for each in rounds) for name in rates},
            {name: _interpreter_ms(name, dataset, config, job) for name in names},
        )


@contextmanager
def _warm_loader(name: str, dataset: Dataset, config: FaceConfig, job: Job) -> Iterator[Iterator[Batch]]:
    config = config.with_values({"data.loader": name})
    with closing(training_batches(config, dataset, job, BATCH, 0)) as stream:
        for _ in range(WARM_UP_BATCHES):
            next(stream)
        yield stream


def _loader_rate(name: str, dataset: Dataset, config: FaceConfig, job: Job, count: int) -> float:
    with _warm_loader(name, dataset, config, job) as stream:
        return BATCH / meters.seconds(lambda: next(stream), job.device, count)


def _interpreter_ms(name: str, dataset: Dataset, config: FaceConfig, job: Job) -> float | None:
    if not can_measure():
        return None
    with spare_core() as core, _warm_loader(name, dataset, config, job) as stream:
        rounds = [
            locked_out_seconds(lambda: deque(islice(stream, LOCKED_BATCHES), 0), core) for _ in range(ROUNDS)
        ]
    valid = [seconds for seconds in rounds if seconds is not None]
    return 1000 * statistics.median(valid) / LOCKED_BATCHES if valid else None


def _bare_rate(files: list[np.ndarray], threads: int, job: Job, count: int) -> float:
    """Return OpenCV's images per second on files in memory, with no augmentation, scaling or batching."""

    def decode(share: list[np.ndarray], repeats: int = count) -> None:
        for _ in range(repeats):
            for file in share:
                cv2.imdecode(file, cv2.IMREAD_COLOR)

    with ThreadPoolExecutor(threads) as pool:
        shares = [files[first::threads] for first in range(threads)]
        list(pool.map(partial(decode, repeats=WARM_UP_BATCHES), shares))
        return count * len(files) / meters.seconds(lambda: list(pool.map(decode, shares)), job.device)


def _some_files(dataset: Dataset) -> list[np.ndarray]:
    files = []
    for record in dataset.records(np.arange(BATCH) * len(dataset) // BATCH):
        with suppress(CorruptImage):
            files.append(np.frombuffer(record.read(), np.uint8))
    return [file for file in files if file.size]
