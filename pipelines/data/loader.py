"""Training batches: planned by position, read ahead in many threads, decoded in the background."""

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np
import torch

from ..runtime.errors import InputError, SvfaceError
from ..runtime.job import Job
from ..runtime.threads import ahead
from .augment import Draws, Look, draw
from .dataset import Dataset, Record
from .images import JPEG_OR_PNG, BrokenImage, check_header, decode_image
from .opencv_decoder import OpenCvDecoder
from .order import replacements, sample_indices
from .settings import DataSettings, decoding_threads, has_dali
from .sources import READ_THREADS

PLANNED_AT_ONCE = 4096
READS_A_TASK = 16
REPLACEMENT_TRIES = 1000
MAX_DECODER_GAP = 6.0  # mean difference of one image, of 255: above rounding, far below a wrong picture


class Batch(NamedTuple):
    images: torch.Tensor
    """float32 NCHW RGB on the job's device, as (x - mean) / std.

    In memory the channels come last. Convolutions follow their input's layout, and are faster in this one.
    """
    labels: torch.Tensor
    """int64 on the job's device."""
    broken: list[str]
    """The place and cause of each record of this rank's batch that was replaced."""


class Decoder(Protocol):
    batches_at_once: int

    def decode(self, files: list[bytes], sizes: set[tuple[int, int]], draws: Draws) -> Any: ...

    def hand_over(self, images: Any) -> torch.Tensor: ...


class _Sample(NamedTuple):
    position: int
    record: Record
    file: bytes
    size: tuple[int, int]
    broken: str | None = None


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
    """This rank's slice of every global batch of `batch` samples, from sample `start` on, without end.

    `mean` and `std` are one number, or three for red, green and blue, also with `bgr`.
    """
    mean, std = (tuple(np.broadcast_to(each, 3).astype(float).tolist()) for each in (mean, std))
    look, local = Look(settings.augment, side, mean, std, bgr), batch // job.world_size
    decoder = _decoder(settings, look, job.device)
    reader = _Reader(dataset, seed)
    read_pool = ThreadPoolExecutor(READ_THREADS, "svface-read")
    decode_pool = ThreadPoolExecutor(decoder.batches_at_once, "svface-decode")

    def start_batches() -> Iterator[Future[tuple[Any, list[_Sample]]]]:
        for places, draws in _plan(dataset, look, seed, start + job.rank * local, batch, local):
            tasks = (places[at : at + READS_A_TASK] for at in range(0, local, READS_A_TASK))
            reads = [read_pool.submit(reader.read, task) for task in tasks]
            yield decode_pool.submit(_decode, decoder, reader, reads, draws)

    # Enough batches under way to keep every decoder and every reading thread busy.
    depth = max(decoder.batches_at_once + 1, READ_THREADS // math.ceil(local / READS_A_TASK))
    try:
        for pending in ahead(start_batches(), depth):
            images, samples = pending.result()
            labels = torch.tensor([sample.record.label for sample in samples])
            if job.device.type == "cuda":
                labels = labels.pin_memory().to(job.device, non_blocking=True)
            yield Batch(decoder.hand_over(images), labels, [each.broken for each in samples if each.broken])
    finally:
        read_pool.shutdown(wait=False, cancel_futures=True)
        decode_pool.shutdown(cancel_futures=True)
        read_pool.shutdown()


def check_decoder(dataset: Dataset, settings: DataSettings, job: Job, *, side: int) -> None:
    """Make sure that DALI on this device gives the pictures that OpenCV gives on the CPU."""
    if settings.loader != "dali":
        return

    def first_images(loader: str, device: torch.device) -> torch.Tensor:
        chosen, alone = settings.model_copy(update={"loader": loader}), Job(device=device)
        stream = batches(dataset, chosen, alone, side=side, mean=0, std=1, seed=0, batch=32, start=0)
        with closing(stream):
            return next(stream).images.cpu()

    expected = first_images("torch", torch.device("cpu"))
    remedy = "Set data.loader=torch to decode on the CPU."
    try:
        found = first_images("dali", job.device)
    except RuntimeError as error:
        raise SvfaceError(f"DALI does not run on {job.device}: {error}\n{remedy}") from error
    gap = (found - expected).abs().mean(dim=(1, 2, 3)).max().item()
    if not gap <= MAX_DECODER_GAP:
        raise SvfaceError(
            f"DALI on {job.device} and OpenCV decode an image {gap:.1f} of 255 apart on average. {remedy}"
        )


def _decoder(settings: DataSettings, look: Look, device: torch.device) -> Decoder:
    threads = decoding_threads(settings.threads, device.type)
    if settings.loader == "torch":
        return OpenCvDecoder(look, device, threads)
    if not has_dali():
        raise InputError("data.loader: DALI is not installed. Install it, or set data.loader=torch.")
    from .dali_decoder import DaliDecoder

    return DaliDecoder(look, device, threads)


def _plan(
    dataset: Dataset, look: Look, seed: int, first: int, stride: int, local: int
) -> Iterator[tuple[list[tuple[int, Record]], Draws]]:
    """Each batch's positions, records and draws, worked out many batches at a time."""
    count = max(1, PLANNED_AT_ONCE // local)
    steps = (stride * np.arange(count)[:, None] + np.arange(local)).ravel()
    for base in itertools.count(first, stride * count):
        positions = base + steps
        indices, draws = sample_indices(seed, positions, len(dataset)), draw(look, seed, positions)
        for at in range(0, len(positions), local):
            rows = slice(at, at + local)
            yield (
                list(zip(positions[rows].tolist(), dataset.records(indices[rows]), strict=True)),
                draws.rows(rows),
            )


class _Reader(NamedTuple):
    dataset: Dataset
    seed: int

    def read(self, places: list[tuple[int, Record]]) -> list[_Sample]:
        samples = []
        for position, record in places:
            try:
                file = record.read()
                if not file.startswith(JPEG_OR_PNG):
                    decode_image(file)  # DALI takes some damaged BMP and TIFF files that OpenCV refuses
                samples.append(_Sample(position, record, file, check_header(file)))
            except BrokenImage as cause:
                samples.append(self.replace(position, record.explain(cause)))
        return samples

    def replace(self, position: int, broken: str) -> _Sample:
        candidates = replacements(self.seed, position, len(self.dataset), REPLACEMENT_TRIES)
        for candidate in candidates[:, None]:
            (record,) = self.dataset.records(candidate)
            try:
                file = record.read()
                decode_image(file)
            except BrokenImage:
                continue
            return _Sample(position, record, file, check_header(file), broken)
        raise InputError(
            f"{broken}; and none of the {len(candidates):,} records tried in its place is sound. "
            "Run `svface inspect` on the data, and fetch or pack it again."
        )

    def make_plain(self, sample: _Sample) -> _Sample:
        """The sample, or its replacement, as a bitmap that every decoder reads."""
        try:
            image = decode_image(sample.file)
        except BrokenImage as cause:
            return self.make_plain(self.replace(sample.position, sample.record.explain(cause)))
        return sample._replace(file=cv2.imencode(".bmp", image[..., ::-1])[1].tobytes())


def _decode(
    decoder: Decoder, reader: _Reader, reads: list[Future[list[_Sample]]], draws: Draws
) -> tuple[Any, list[_Sample]]:
    def attempt(samples: list[_Sample]) -> tuple[Any, list[_Sample]]:
        files, sizes = [sample.file for sample in samples], {sample.size for sample in samples}
        return decoder.decode(files, sizes, draws), samples

    samples = [sample for read in reads for sample in read.result()]
    try:
        return attempt(samples)
    except BrokenImage:  # damage past the header, or a format that only OpenCV reads
        samples = [reader.make_plain(sample) for sample in samples]
    try:
        return attempt(samples)
    except BrokenImage as error:
        raise SvfaceError(f"{error}\nThe images are sound. Set data.loader=torch.") from error
