"""The two loaders beside bare decoding on the same images, and with slow storage."""

import copy
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from ..data.dataset import Dataset, open_dataset
from ..data.images import BrokenImage
from ..data.loader import batches
from ..data.settings import decoding_threads, has_dali
from ..recognize.config import FaceConfig
from ..runtime.job import Job
from ..runtime.progress import working
from . import meters

ROUNDS = 5
WARM_UP_BATCHES = 10
BATCH = 128
LATENCY = 0.002  # seconds, as of a network file system


@dataclass(frozen=True)
class LoaderBench:
    threads: int
    images_per_second: dict[str, float]
    """The median of rounds in which the loaders take turns."""


def bench_loader(config: FaceConfig, images: int = 10_000) -> LoaderBench:
    """With the config's data, augmentation and threads, for about so many images a round."""
    dataset, job = open_dataset(config.data.train, config.data.exclude), Job()
    threads, count = decoding_threads(config.data.threads, job.device.type), -(-images // BATCH)
    storages = {"": dataset, f", {1000 * LATENCY:g} ms a read": _with_latency(dataset)}
    contenders: dict[str, Callable[[], float]] = {
        name + note: partial(_loader_rate, name, storage, config, job, count)
        for name in (["dali", "torch"] if has_dali() else ["torch"])
        for note, storage in storages.items()
    }
    contenders["bare decoding"] = partial(_bare_rate, _some_files(dataset), threads, job, count)
    with working("Timing the loaders"):
        rounds = [{name: rate() for name, rate in contenders.items()} for _ in range(ROUNDS)]
    return LoaderBench(
        threads, {name: statistics.median(each[name] for each in rounds) for name in contenders}
    )


def _with_latency(dataset: Dataset) -> Dataset:
    def delayed(read: Callable[..., bytes], *place: int) -> bytes:
        time.sleep(LATENCY)
        return read(*place)

    slow = copy.copy(dataset)  # it opens the sets anew
    for source in slow.sources:
        source.read = partial(delayed, source.read)  # type: ignore[method-assign]
    return slow


def _loader_rate(name: str, dataset: Dataset, config: FaceConfig, job: Job, count: int) -> float:
    settings, model = config.data.model_copy(update={"loader": name}), config.model
    stream = batches(
        dataset, settings, job, side=model.side, mean=model.mean, std=model.std, seed=0, batch=BATCH, start=0
    )
    with closing(stream):
        for _ in range(WARM_UP_BATCHES):
            next(stream)
        return BATCH / meters.seconds(lambda: next(stream), job.device, count)


def _bare_rate(files: list[np.ndarray], threads: int, job: Job, count: int) -> float:
    """OpenCV on files that are in memory already, with no augmentation, scaling or batching."""

    def decode(share: list[np.ndarray]) -> None:
        for _ in range(count):
            for file in share:
                cv2.imdecode(file, cv2.IMREAD_COLOR)

    with ThreadPoolExecutor(threads) as pool:
        shares = [files[first::threads] for first in range(threads)]
        return count * len(files) / meters.seconds(lambda: list(pool.map(decode, shares)), job.device)


def _some_files(dataset: Dataset) -> list[np.ndarray]:
    files = []
    for record in dataset.records(np.arange(BATCH) * len(dataset) // BATCH):
        with suppress(BrokenImage):
            files.append(np.frombuffer(record.read(), np.uint8))
    return [file for file in files if file.size]
