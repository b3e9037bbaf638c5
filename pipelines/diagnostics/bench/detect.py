"""Detection beside YuNet in OpenCV, and the whole of alignment, on the same photos and threads."""

import os
import queue
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import cv2
import numpy as np

from ...data.open_images import open_images
from ...data.photos.image_set import ImageFiles
from ...data.photos.images import CorruptImage, shrunk
from ...detect.choice import DetectorChoice
from ...detect.opening import open_detector
from ...detect.stream import faces_in, in_batches, read_photo, working_threads
from ...prepare.align.options import AlignOptions
from ...prepare.align.run import align
from ...runtime.errors import InputError
from ...runtime.job import Job
from ...runtime.progress import working
from .. import meters

ROUNDS = 3


@dataclass(frozen=True)
class DetectBench:
    photos: int
    threads: int
    device: str
    photos_per_second: dict[str, float]
    """From the file to its faces, or for `align` to a finished set. The median of rounds taken in turn."""


def bench_detect(
    images: Path, choice: DetectorChoice, yunet: Path | None = None, limit: int = 500
) -> DetectBench:
    """On at most `limit` photos, spread over the set. Only `align` is timed with its start-up."""
    listed = open_images(images)
    chosen = range(0, len(listed), -(-len(listed) // limit))
    if isinstance(listed.store, ImageFiles):
        return _bench([Path(listed.describe(at)) for at in chosen], choice, yunet)
    with tempfile.TemporaryDirectory() as folder:  # all contenders start from a file
        for at in chosen:
            with suppress(CorruptImage):
                Path(folder, f"{at}.jpg").write_bytes(listed.read(at))
        return _bench(sorted(Path(folder).iterdir()), choice, yunet)


def _bench(paths: list[Path], choice: DetectorChoice, yunet: Path | None) -> DetectBench:
    job = Job()
    threads = working_threads(job.device)
    detector = open_detector(choice, job.device)

    def detect() -> None:
        for _ in faces_in(detector, paths, threads):
            pass

    contenders: dict[str, Callable[[], None]] = {
        "svface": detect,
        "svface align": partial(_align, paths, choice, job),
    }
    if yunet:
        peer = _OpenCvYuNet(yunet, choice, threads)
        contenders["YuNet, one photo per thread"] = partial(_yunet_side_by_side, peer, paths, threads)
        contenders["YuNet, OpenCV's threads"] = partial(_yunet_in_turn, peer, paths, threads)
    with working("Timing"):
        seconds = meters.in_turns(list(contenders.values()), job.device, ROUNDS)
    rates = {name: len(paths) / median(each) for name, each in zip(contenders, seconds, strict=True)}
    return DetectBench(len(paths), threads, job.device.type, rates)


def _align(paths: list[Path], choice: DetectorChoice, job: Job) -> None:
    with tempfile.TemporaryDirectory() as name:
        (person := Path(name) / "photos" / "person").mkdir(parents=True)
        for number, path in enumerate(paths):
            os.symlink(path.absolute(), person / f"{number}{path.suffix}")  # noqa: PTH211
        align(AlignOptions(person.parent, Path(name) / "crops", detector=choice), job)


class _OpenCvYuNet:
    """YuNet with svface's decoding and shrinking. Like svface's detector, it is loaded before any timing."""

    def __init__(self, model: Path, choice: DetectorChoice, threads: int) -> None:
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
        self._side = choice.side
        self._idle: queue.LifoQueue[cv2.FaceDetectorYN] = queue.LifoQueue()  # each serves one thread at once
        try:
            for _ in range(threads):
                network = cv2.FaceDetectorYN.create(str(model), "", (64, 96), choice.min_score)
                network.detect(np.zeros((96, 64, 3), np.uint8))
                self._idle.put(network)
        except cv2.error as error:
            raise InputError(
                f"--yunet: OpenCV cannot run {model}. Give a YuNet file with dynamic sides."
            ) from error

    def __call__(self, paths: list[Path]) -> list[Path]:
        network = self._idle.get()
        try:
            for photo in map(read_photo, paths):
                if not isinstance(photo, CorruptImage):
                    view = cv2.cvtColor(shrunk(photo, self._side / max(photo.shape[:2])), cv2.COLOR_RGB2BGR)
                    network.setInputSize(view.shape[1::-1])
                    network.detect(view)
        finally:
            self._idle.put(network)
        return paths


def _yunet_side_by_side(yunet: _OpenCvYuNet, paths: list[Path], threads: int) -> None:
    list(in_batches(yunet, paths, threads))


def _yunet_in_turn(yunet: _OpenCvYuNet, paths: list[Path], threads: int) -> None:
    cv2.setNumThreads(threads)
    yunet(paths)
