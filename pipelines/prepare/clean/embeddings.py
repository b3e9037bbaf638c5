"""The one pass over the images. It keeps a float16 embedding and a grey thumbnail of each."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from ...data.photos.images import CorruptImage, decode_image
from ...inference.embedder import Embedder
from ...inference.extraction import READERS
from ...runtime.errors import InputError
from ...runtime.threads import in_order
from ...runtime.workspace import Table, Workspace, ranges
from .images import Benchmarks, ImageSet, Reader

log = logging.getLogger(__name__)

SMALLEST_BLOCK, LARGEST_BLOCK, USUAL_BLOCKS = 64, 8192, 256
THUMBNAIL = 16
PROBES, PROBE_SCALE, PROBE_QUALITY = 128, 0.75, 50


def row_type(dim: int) -> np.dtype:
    """An unreadable image has a row of zeros. `unusual` marks a size that aligned crops do not have."""
    shapes = ("embedding", "<f2", dim), ("thumbnail", "u1", (THUMBNAIL, THUMBNAIL))
    return np.dtype([*shapes, ("bytes", "<u4"), ("unusual", "?")], align=True)


@dataclass(frozen=True)
class Embedded:
    """All that the decisions rest on."""

    table: Table
    labels: np.ndarray
    """Of each row of the table, in ascending order."""
    copy_cosines: np.ndarray
    benchmark: np.ndarray
    """The embeddings of all benchmarks' images."""


def embed_sets(
    workspace: Workspace, embedder: Embedder, images: ImageSet, benchmarks: Benchmarks, flip: bool
) -> Embedded:
    """The benchmarks come first, so that a wrong one shows early."""
    job, against = workspace.job, [np.empty((0, embedder.dim), np.float16)]
    for each in benchmarks.each:
        table = _embed_all(
            workspace, f"against-{each.fingerprint[:16]}", embedder, each.readers, each.size, flip
        )
        job.on_main(partial(_check_crops, table, f"--against {each.path}", is_benchmark=True))
        against.append(table.take(range(each.size), "embedding"))
    table = _embed_all(workspace, "images", embedder, images.readers, len(images), flip)
    job.on_main(partial(_check_crops, table, str(images.path), is_benchmark=False))
    probes = images.readers(np.linspace(0, len(images) - 1, min(PROBES, len(images))).astype(np.int64))
    copies = workspace.array("copies", "Embedding test copies", lambda: _copy_cosines(embedder, probes, flip))
    return Embedded(table, images.labels, copies, np.concatenate(against))


def _check_crops(table: Table, subject: str, is_benchmark: bool) -> None:
    unusual = sum(int(block["unusual"].sum()) for block in table.blocks())
    unreadable = sum(int((block["bytes"] == 0).sum()) for block in table.blocks())
    if unreadable == len(table):
        raise InputError(f"{subject}: has no image that can be read. Run `svface inspect` on it.")
    if unreadable:
        log.warning("%s: %d of %d images cannot be read, and take no part.", subject, unreadable, len(table))
    if unusual:
        log.warning(
            "%s: %d of %d images have an unusual size and were resized. If they are photos and not aligned "
            "crops, %s. Run `svface align` on them first.",
            subject, unusual, len(table), "their people are missed" if is_benchmark else "it decides badly",
        )  # fmt: skip


def _embed_all(
    workspace: Workspace,
    name: str,
    embedder: Embedder,
    readers: Callable[[range], list[Reader]],
    count: int,
    flip: bool,
) -> Table:
    blocks = ranges(count, min(max(count // USUAL_BLOCKS, SMALLEST_BLOCK), LARGEST_BLOCK))
    return workspace.table(
        name,
        "Embedding (blocks)",
        blocks,
        lambda block: embed(embedder, readers(block), flip, workspace.stop_if_asked),
    )


def embed(
    embedder: Embedder, readers: Sequence[Reader], flip: bool, between: Callable[[], None] = lambda: None
) -> np.ndarray:
    """A row for each image. Threads decode ahead of the network."""
    rows, usual = np.zeros(len(readers), row_type(embedder.dim)), embedder.usual_sizes
    blank = np.zeros((embedder.side, embedder.side, 3), np.uint8)  # so that a GPU sees one batch size

    def decode(index: int) -> np.ndarray:
        try:
            image = decode_image(encoded := readers[index]())
        except CorruptImage:
            return blank
        rows[index] = 0, thumbnail(image), len(encoded), image.shape[:2] not in usual
        return image

    def batches() -> Iterator[np.ndarray]:
        indices = ranges(len(rows), embedder.batch)
        for batch in in_order(lambda some: embedder.stacked(list(map(decode, some))), indices, READERS):
            between()
            yield batch

    raw = np.concatenate(list(embedder.stream(batches(), flip=flip)))
    if (readable := rows["bytes"] > 0).any():
        names = ["an image"] * int(readable.sum())
        rows["embedding"][readable] = embedder.unit(embedder.checked(raw[readable], names))
    return rows


def thumbnail(image: np.ndarray) -> np.ndarray:
    return cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (THUMBNAIL,) * 2, interpolation=cv2.INTER_AREA)


def _copy_cosines(embedder: Embedder, readers: Sequence[Reader], flip: bool) -> np.ndarray:
    """How alike the model finds each image and a smaller, re-encoded copy of it."""

    def shrunk(read: Reader) -> Reader:
        def read_copy() -> bytes:
            image = decode_image(read())[..., ::-1]
            size = [max(1, round(side * PROBE_SCALE)) for side in image.shape[1::-1]]
            small = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
            return cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, PROBE_QUALITY])[1].tobytes()

        return read_copy

    originals, copies = np.split(embed(embedder, [*readers, *map(shrunk, readers)], flip), 2)
    return cosines(originals["embedding"], copies["embedding"])[originals["bytes"] > 0]


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row, of unit vectors."""
    return np.einsum("ij,ij->i", first.astype(np.float32), second.astype(np.float32))
