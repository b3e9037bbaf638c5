"""Detection beside YuNet in OpenCV, and the whole of alignment, on the same photos and threads."""

import itertools
import queue
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import cv2
import numpy as np

from ...data.open_images import open_images
from ...data.photos.image_set import ImageFiles, ImageSet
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
    """Time at most `limit` photos, spread over the set. Only `align` is timed with its start-up.

    The contenders take turns in one process, so they share its allocator, threads and page cache.
    """
    listed, job = open_images(images), Job()
    threads, detector = working_threads(job.device), open_detector(choice, job.device)
    with tempfile.TemporaryDirectory() as name, working("Timing"):
        photos, runs = Path(name, "photos"), (Path(name, f"crops-{number}") for number in itertools.count())
        paths = _as_files(listed, range(0, len(listed), -(-len(listed) // limit)), photos / "person")
        contenders: dict[str, Callable[[], object]] = {
            "svface": lambda: list(faces_in(detector, paths, threads)),
            "svface align": lambda: align(AlignOptions(photos, next(runs), detector=choice), job),
        }
        if yunet:
            peer = _OpenCvYuNet(yunet, choice, threads)
            cv2.setNumThreads(threads)  # `in_batches` turns them off while it runs
            contenders["YuNet, one photo per thread"] = lambda: list(in_batches(peer, paths, threads))
            contenders["YuNet, OpenCV's threads"] = lambda: peer(paths)
        seconds = meters.in_turns(list(contenders.values()), job.device, ROUNDS)
    rates = {name: len(paths) / median(each) for name, each in zip(contenders, seconds, strict=True)}
    return DetectBench(len(paths), threads, job.device.type, rates)


def _as_files(images: ImageSet, positions: range, folder: Path) -> list[Path]:
    """Link or write some images into a new folder, since all contenders start from a file."""
    folder.mkdir(parents=True)
    for at in positions:
        if isinstance(images.store, ImageFiles):
            (folder / f"{at}.jpg").symlink_to(Path(images.store.describe(images.rows[at])).absolute())
        else:
            with suppress(CorruptImage):
                (folder / f"{at}.jpg").write_bytes(images.read(at))
    return sorted(folder.iterdir())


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
