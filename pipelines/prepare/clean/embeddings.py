"""The one pass over the images. It keeps a float16 embedding and a grey thumbnail of each."""

import logging
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from ...data.photos.image_set import ImageSet, ImagesInMemory
from ...data.photos.images import CorruptImage
from ...detect.opening import open_detector
from ...inference.embedder import Embedder
from ...inference.extraction import Extractor, Measure, seem_photos, unit_or_zero
from ...inference.reuse import embed_what_changed
from ...inference.unaligned import require_aligned
from ...runtime.blocks import Advance, BlockFolder, BlockTable, even_blocks
from ...runtime.errors import InputError
from .images import Benchmarks

log = logging.getLogger(__name__)

IMAGES, COPIES = "images", "copies"  # the tables of the set itself
SMALLEST_BLOCK, THUMBNAIL = 64, 16
PROBES, PROBE_SCALE, PROBE_QUALITY = 128, 0.75, 50


def row_type(dim: int) -> np.dtype:
    """Return the type of a stored row. `unusual` is a size that no crop has.

    An unreadable image has zeros. A face that is too poor to recognise has them as its embedding.
    """
    shapes = ("embedding", "<f2", dim), ("thumbnail", "u1", (THUMBNAIL, THUMBNAIL))
    return np.dtype([*shapes, ("bytes", "<u4"), ("unusual", "?")], align=True)


@dataclass(frozen=True)
class EmbeddedSets:
    """The embeddings that a cleaning decides by: of its images, of test copies and of the benchmarks."""

    table: BlockTable
    labels: np.ndarray
    """The label of each row of the table, in ascending order."""
    copy_cosines: np.ndarray
    benchmark: np.ndarray
    """The embeddings of all benchmarks' images."""


def embed_sets(
    workspace: BlockFolder,
    embedder: Embedder,
    images: ImageSet,
    benchmarks: Benchmarks,
    flip: bool,
    earlier: Sequence[Path],
) -> EmbeddedSets:
    """Embed the set and the benchmarks. Those come first, so that a wrong one shows early.

    `earlier` are the `IMAGES` tables of other cleanings with this model, whose rows serve again.
    """
    measure = Measure(("u1", (THUMBNAIL, THUMBNAIL)), thumbnail)
    extractor = Extractor(embedder, flip=flip, measure=measure, rates=True)
    job, against = workspace.job, [np.empty((0, embedder.dim), np.float16)]
    for each, fingerprint in zip(benchmarks.sets, benchmarks.fingerprints, strict=True):
        name, used = f"against-{fingerprint[:16]}", extractor
        if not each.are_crops and seem_photos(each, embedder.side):
            log.info("--against %s: holds photos, so their faces are found first.", each.path)
            name, used = f"{name}-photos", replace(used, detector=open_detector(None, job.device))
        blocks = even_blocks(len(each), SMALLEST_BLOCK)
        table = workspace.streamed(name, "Embedding", blocks, partial(embed, used, each))
        job.on_main(partial(_check_crops, table, f"--against {each.path}", "their people are missed"))
        against.append(table.take(range(len(each)), "embedding"))

    if not images.are_crops and seem_photos(images, embedder.side):
        require_aligned(images)
    blocks, work = even_blocks(len(images), SMALLEST_BLOCK), partial(embed, extractor)
    table = embed_what_changed(workspace, IMAGES, "Embedding", images, blocks, work, earlier)
    job.on_main(partial(_check_crops, table, str(images.path), "it decides badly"))
    copies = workspace.array(COPIES, "Embedding test copies", partial(_copy_cosines, extractor, images))
    return EmbeddedSets(table, images.labels, copies, np.concatenate(against))


def _check_crops(table: BlockTable, subject: str, harm: str) -> None:
    unusual = sum(int(block["unusual"].sum()) for block in table.blocks())
    unreadable = sum(int((block["bytes"] == 0).sum()) for block in table.blocks())
    if unreadable == len(table):
        raise InputError(
            f"{subject}: has no image that can be read and shows a face. Run `svface inspect` on it."
        )
    if unreadable:
        log.warning(
            "%s: %d of %d images cannot be read or show no face, and take no part.",
            subject,
            unreadable,
            len(table),
        )
    if unusual:
        log.warning(
            "%s: %d of %d images have an unusual size and were resized. If they are photos and not aligned "
            "crops, %s. Run `svface align` on them first.",
            subject, unusual, len(table), harm,
        )  # fmt: skip


def embed(
    extractor: Extractor, images: ImageSet, blocks: Sequence[range], advance: Advance = lambda _: None
) -> Generator[np.ndarray, None, None]:
    """Yield each block's rows."""
    for found in extractor.blocks(images, blocks, advance):
        rows, facts = np.zeros(len(found), row_type(extractor.embedder.dim)), found["facts"]
        rows["embedding"], rows["thumbnail"] = unit_or_zero(extractor.embedder, found), facts["measured"]
        rows["bytes"], rows["unusual"] = facts["bytes"] * (facts["reason"] == b""), facts["unusual"]
        yield rows


def thumbnail(image: np.ndarray) -> np.ndarray:
    return cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (THUMBNAIL,) * 2, interpolation=cv2.INTER_AREA)


def _copy_cosines(extractor: Extractor, images: ImageSet) -> np.ndarray:
    """Return how alike the model finds some images and smaller, re-encoded copies of them."""

    def copy(at: int) -> bytes:
        try:
            image = images.pixels(at)[..., ::-1]
        except CorruptImage:
            return b""
        size = [max(1, round(side * PROBE_SCALE)) for side in image.shape[1::-1]]
        small = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        return cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, PROBE_QUALITY])[1].tobytes()

    probes = np.linspace(0, len(images) - 1, min(PROBES, len(images))).astype(np.int64)
    every = range(len(probes))
    shrunk = ImageSet(
        images.path, ImagesInMemory(["a test copy"] * len(probes), list(map(copy, probes))), every
    )
    (originals,) = embed(extractor, images.take(probes), [every])
    (copies,) = embed(replace(extractor, rates=False), shrunk, [every])
    return cosines(originals["embedding"], copies["embedding"])[originals["embedding"].any(1)]


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the cosines of unit vectors, row by row."""
    return np.einsum("ij,ij->i", first.astype(np.float32), second.astype(np.float32))
