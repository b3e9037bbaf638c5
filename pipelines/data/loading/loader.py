"""Training batches, made in the background. The training process runs next to no Python for each sample."""

import itertools
import logging
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F

from ...runtime.errors import InputError, SvfaceError
from ...runtime.hardware.transfer import upload
from ...runtime.job import Job
from ...runtime.outages import Patience
from ...runtime.threads import ahead, decoding_threads
from ..dataset import Dataset
from ..photos.images import CorruptImage, decode_image, encode_jpeg
from ..settings import DataSettings, has_dali
from .augment import Transform, render
from .opencv_decoder import OpenCvDecoder
from .reader import BatchPlan, Files, Form, Prepared, Reader
from .reader_process import ReaderProcess

log = logging.getLogger(__name__)

BATCHES_READY = 2
EARLY_SAMPLES = 256  # are read in this process, so that no run waits for the reader process to start
# DALI builds its pipeline again after each failure. It decodes no more once both are reached.
FAILURES, FAILED_SHARE = 3, 0.1
CHECKED_SAMPLES = 32
MAX_DECODER_GAP = 6.0  # mean difference of one image, of 255: above rounding, far below a wrong picture
USE_OPENCV = "Set data.loader=torch to decode on the CPU."


class Batch(NamedTuple):
    images: torch.Tensor
    """float32 NCHW on the job's device, as (x - mean) / std. RGB, unless BGR was asked for.

    In memory the channels come last. Convolutions follow their input's layout, and are faster in this one.
    """
    labels: torch.Tensor
    """int64 on the job's device."""
    broken: list[str]
    """The place and cause of each corrupt record of this rank's batch that was replaced."""
    indices: np.ndarray
    """Each image's index in the data set."""


class Decoder(Protocol):
    """The loader's last stage: it decodes in a worker thread, and hands over in the training thread."""

    form: Form

    def decode(self, batch: Prepared) -> Any: ...

    def hand_over(self, images: Any) -> torch.Tensor: ...


def batches(
    dataset: Dataset,
    settings: DataSettings,
    job: Job,
    *,
    side: int,
    mean: float | Sequence[float],
    std: float | Sequence[float],
    bgr: bool = False,
    seed: int,
    batch: int,
    start: int,
) -> Generator[Batch, None, None]:
    """Yield this rank's slice of every global batch of `batch` samples, from sample `start` on, for ever.

    `mean` and `std` are one number, or three for red, green and blue, also with `bgr`.
    It raises `Outage` if the storage stays away for `settings.outage_seconds`, or until `job.should_stop`.
    """
    mean, std = (tuple(np.broadcast_to(each, 3).astype(float).tolist()) for each in (mean, std))
    if bgr:
        mean, std = mean[::-1], std[::-1]
    transform, local = Transform(settings.augment, side, mean, std, bgr), batch // job.world_size
    threads = decoding_threads(settings.threads, job.device.type)
    decoder = _decoder(settings.loader, transform, job.device, threads)
    plan = BatchPlan(
        dataset, transform, seed, start + job.rank * local, batch, local, threads, settings.shares
    )
    with closing(_Prefetcher(plan, decoder, Patience(settings.outage_seconds, job))) as prefetcher:
        for images, prepared in prefetcher:
            labels = upload(torch.from_numpy(prepared.labels), job.device)
            yield Batch(decoder.hand_over(images), labels, prepared.replaced, prepared.indices)


def resized(images: torch.Tensor, side: int) -> torch.Tensor:
    """Return a batch of square images at `side`, without aliasing."""
    if images.shape[-1] == side:
        return images
    return F.interpolate(images, side, mode="bilinear", antialias=True)


class _Prefetcher:
    """One thread that fetches each batch from a reader and decodes it."""

    def __init__(self, plan: BatchPlan, decoder: Decoder, patience: Patience) -> None:
        self._decoder, self._form, self._failures = decoder, decoder.form, 0
        self._early_batches = max(1, EARLY_SAMPLES // plan.size)
        self._early, self._process = Reader(plan, self._early_batches), ReaderProcess(plan)
        self._thread, self._patience = ThreadPoolExecutor(1, "svface-prefetch"), patience

    def __iter__(self) -> Generator[tuple[Any, Prepared], None, None]:
        for pending in ahead((self._thread.submit(self._make, n) for n in itertools.count()), BATCHES_READY):
            yield pending.result()

    def close(self) -> None:
        self._patience.give_up()
        self._process.interrupt()
        self._thread.shutdown(cancel_futures=True)
        self._process.close()
        self._early.close()

    def _make(self, number: int) -> tuple[Any, Prepared]:
        if number == self._early_batches // 2:
            self._process.start()
        if number == self._early_batches:
            self._early.close()
        stored = self._fetch(number, self._form)
        try:
            return self._decoder.decode(stored), stored
        except CorruptImage as error:  # corrupt past its header, read only by OpenCV, or DALI's fault
            cause = error
        bitmaps = self._fetch(number, Form.BITMAPS)
        try:
            images = self._decoder.decode(bitmaps)
        except CorruptImage as error:
            raise SvfaceError(f"{error}\nThe images are valid. {USE_OPENCV}") from error
        if bitmaps.replaced == stored.replaced:
            self._note_failure_on_valid_images(number, cause)
        return images, bitmaps

    def _fetch(self, number: int, form: Form) -> Prepared:
        reader = self._early if number < self._early_batches else self._process
        return self._patience.retry_on_outage(lambda: reader.get(number, form, self._form))

    def _note_failure_on_valid_images(self, number: int, cause: CorruptImage) -> None:
        self._failures += 1
        if self._failures == 1:
            log.warning("OpenCV decoded a batch of valid images, which is slower, since %s", cause)
        if self._failures >= max(FAILURES, FAILED_SHARE * (number + 1)):
            self._form = Form.BITMAPS
            log.warning(
                "DALI has failed on %d of %d batches of valid images, so from now on OpenCV decodes them, "
                "and DALI only augments. data.loader=torch may be faster.",
                self._failures, number + 1,
            )  # fmt: skip


def check_decoder(dataset: Dataset, settings: DataSettings, job: Job, *, side: int) -> None:
    """Make sure that DALI on this device, with no fallback, gives the pictures that OpenCV gives."""
    if settings.loader != "dali":
        return
    transform = Transform(settings.augment, side, (0.0,) * 3, (1.0,) * 3, bgr=False)
    decoder = _decoder("dali", transform, job.device, decoding_threads(settings.threads, job.device.type))
    patience = Patience(settings.outage_seconds, job)

    def gap(batch: Prepared) -> float:
        expected = torch.from_numpy(render(_pixels(batch), batch.draws, transform)).permute(0, 3, 1, 2)
        found = decoder.hand_over(decoder.decode(batch)).cpu()
        return (found - expected).abs().mean(dim=(1, 2, 3)).max().item()

    with closing(
        ReaderProcess(BatchPlan(dataset, transform, 0, 0, CHECKED_SAMPLES, CHECKED_SAMPLES, 1))
    ) as reader:
        stored = patience.retry_on_outage(lambda: reader.get(0, Form.FILES, Form.FILES))
        bitmaps = patience.retry_on_outage(lambda: reader.get(0, Form.BITMAPS, Form.FILES))
    try:
        try:
            largest = gap(stored)
        except CorruptImage:  # a file may be corrupt or unusual. With plain JPEG there is no such excuse
            images = _pixels(bitmaps)
            jpegs = Files.joined(list(map(encode_jpeg, images)), {image.shape[:2] for image in images})
            largest = gap(bitmaps._replace(images=jpegs))
    except (CorruptImage, RuntimeError) as error:
        raise SvfaceError(f"DALI does not decode on {job.device}: {error}\n{USE_OPENCV}") from error
    if not largest <= MAX_DECODER_GAP:
        raise SvfaceError(
            f"DALI on {job.device} and OpenCV decode an image {largest:.1f} of 255 apart on average. "
            + USE_OPENCV
        )


def _pixels(batch: Prepared) -> list[np.ndarray]:
    assert isinstance(batch.images, Files)
    return list(map(decode_image, batch.images.each()))


def _decoder(name: str, transform: Transform, device: torch.device, threads: int) -> Decoder:
    if name == "torch":
        return OpenCvDecoder(transform, device)
    if not has_dali():
        raise InputError("data.loader: DALI is not installed. Install it, or set data.loader=torch.")
    from .dali_decoder import DaliDecoder

    return DaliDecoder(transform, device, threads)
