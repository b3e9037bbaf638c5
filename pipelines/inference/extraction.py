"""Feature extraction: the one loop from image files to embeddings, or to the reason why there is none."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from ..data.photos.image_set import ImageSet
from ..data.photos.images import CorruptImage, check_header, resize
from ..data.photos.template import similarity
from ..data.record_images import CROP_SIZES
from ..detect.detector import Detector
from ..detect.stream import each_photo, in_batches, working_threads
from ..runtime.blocks import Advance
from ..runtime.errors import InputError
from ..runtime.hardware.device import choose_device
from ..runtime.job import Job
from ..runtime.threads import batched
from .collapse import mean_cosine
from .cropping import UNREADABLE, Portrait, Skip, crop_photos, doubt_about
from .embedder import Embedder
from .passes import run_pass
from .quality import CAUSES, POOR, RATING, pixel_statistics
from .unaligned import require_aligned

log = logging.getLogger(__name__)

READERS, ROWS_AT_ONCE, SAMPLED = 4, 8192, 32
FACTS = [
    ("reason", "S12"),  # why the image has no embedding, and in more words:
    ("detail", "S116"),
    ("bytes", "<u4"),  # the size of its file
    ("turned", "?"),  # the photo lay on its side or upside down
    ("doubtful", "?"),  # it was taken as it is, but may not be upright
    ("crowded", "?"),  # it shows other faces beside the main one
    ("contested", "?"),  # one of them is nearly as prominent
    ("unusual", "?"),  # it is a crop of a size that aligned ones do not have
    ("rating", RATING),  # its face's quality, if that was asked for, and what that rests on:
    ("statistics", "<f4", 3),
    ("doubt", "u1"),
]


class Measure(NamedTuple):
    """A function of each image's pixels, run while they are at hand. It gives the fact `measured`."""

    dtype: Any
    of: Callable[[np.ndarray], Any]


@dataclass(frozen=True)
class Extractor:
    """Embeds the main face of each photo or, without a detector, each aligned crop."""

    embedder: Embedder
    detector: Detector | None = None
    flip: bool = True
    measure: Measure | None = None
    rates: bool = False
    """Whether to rate each face's quality."""

    @property
    def facts_type(self) -> np.dtype:
        return np.dtype([*FACTS, *([("measured", self.measure.dtype)] if self.measure else [])])

    @property
    def row_type(self) -> np.dtype:
        """The type of a row: an image's raw embedding, or zeros if it has none, and the facts about it."""
        return np.dtype([("raw", "<f4", self.embedder.dim), ("facts", self.facts_type)])

    def blocks(
        self, images: ImageSet, blocks: Sequence[range], advance: Advance = lambda _: None
    ) -> Generator[np.ndarray, None, None]:
        """Yield the rows of each block. Reading and the network run on into the next one meanwhile."""
        with closing(self._rows(images, itertools.chain.from_iterable(blocks), advance)) as rows:
            yield from (self._rated(np.fromiter(rows, self.row_type, len(block))) for block in blocks)

    def _rated(self, rows: np.ndarray) -> np.ndarray:
        if self.rates:
            facts, found = rows["facts"], rows["facts"]["reason"] == b""
            evidence = rows["raw"][found], facts["statistics"][found], facts["doubt"][found]
            facts["rating"][found] = self.embedder.quality.rate(*evidence)
        return rows

    def _rows(
        self, images: ImageSet, positions: Iterable[int], advance: Advance
    ) -> Generator[np.void, None, None]:
        embedder, waiting, described = self.embedder, deque[np.void](), deque[int]()
        detector = None if images.are_crops else self.detector
        threads = working_threads(choose_device()) if detector else READERS

        def crops() -> Iterator[np.ndarray]:
            for at, row, crop in in_batches(partial(self._crops, images, detector), positions, threads):
                advance(1)
                waiting.append(row)
                if crop is not None:
                    described.append(at)
                    yield crop

        # Batches are formed after the skips, so that a GPU sees one shape.
        for raw in embedder.stream(map(np.stack, batched(crops(), embedder.batch)), flip=self.flip):
            places = [described.popleft() for _ in raw]
            for embedding in embedder.checked(raw, map(images.describe, places)):
                while (row := waiting.popleft())["facts"]["reason"]:
                    yield row
                row["raw"] = embedding
                yield row
        yield from waiting

    def _crops(
        self, images: ImageSet, detector: Detector | None, positions: list[int]
    ) -> Iterator[tuple[int, np.void, np.ndarray | None]]:
        """Yield each image's position, its row with the facts, and its crop if it has one."""
        rows, side = np.zeros(len(positions), self.row_type), self.embedder.side

        def read(at: int, facts: np.void) -> bytes:
            facts["bytes"] = len(file := images.read(at))
            return file

        def crop(photos: list[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray | Portrait | Skip]]:
            return zip(photos, crop_photos(detector, photos, side) if detector else photos, strict=True)

        files = [partial(read, *each) for each in zip(positions, rows["facts"], strict=True)]
        for at, row, seen in zip(positions, rows, each_photo(crop, files), strict=True):
            facts = row["facts"]
            photo, found = (None, Skip(UNREADABLE, str(seen))) if isinstance(seen, CorruptImage) else seen
            if photo is None or isinstance(found, Skip):
                facts["reason"], facts["detail"] = (str(text).encode(errors="replace") for text in found)
                yield at, row, None
                continue
            if self.measure:
                facts["measured"] = self.measure.of(photo)
            if isinstance(found, Portrait):
                found, face = found
                facts["turned"], facts["doubtful"] = face.turn != 0, face.doubtful
                facts["crowded"], facts["contested"] = face.faces > 1, face.contested
                facts["doubt"] = doubt_about(face, detector)
            elif images.landmarks is not None:
                # Plainly bilinear, however large the face, because the published figures are.
                matrix = similarity(images.landmarks[images.rows[at]], side)
                found = cv2.warpAffine(photo, matrix, (side, side))
            facts["unusual"] = found.shape[:2] not in self.embedder.usual_sizes
            found = resize(found, side)
            if self.rates:
                facts["statistics"] = pixel_statistics(found)
            yield at, row, found


@dataclass(frozen=True)
class Embeddings:
    """The raw embeddings of an `ImageSet`, and the `FACTS` about each image."""

    images: ImageSet
    raw: np.ndarray
    facts: np.ndarray

    @property
    def found(self) -> np.ndarray:
        """The positions of the images that have an embedding."""
        return np.flatnonzero(self.facts["reason"] == b"")

    def skipped(self) -> dict[int, Skip]:
        """Return why each of the others has none, by its position."""
        skips = ((at, self.facts[at]) for at in np.flatnonzero(self.facts["reason"]).tolist())
        return {at: Skip(row["reason"].decode(), row["detail"].decode(errors="ignore")) for at, row in skips}

    def poor(self) -> dict[int, Skip]:
        """Return why each rated face that is too poor for a verdict is so, by its position."""
        causes = self.facts["rating"]["cause"]
        return {at: Skip(POOR, CAUSES[causes[at]]) for at in np.flatnonzero(causes).tolist()}

    def names_with(self, fact: str) -> list[str]:
        return list(map(self.images.name, np.flatnonzero(self.facts[fact]).tolist()))

    def unit(self) -> np.ndarray:
        """Return the L2-normalised rows of `found`. They take the memory of `raw`, which may be gigabytes."""
        return normalise(move_up(self.raw, self.found))

    def require_all(self, but: Sequence[int] | np.ndarray = ()) -> None:
        """Refuse a set in which an image has no embedding, `but` those at these positions."""
        skipped = self.skipped()
        needed = np.setdiff1d(list(skipped), but).astype(int).tolist()
        problems = [f"{self.images.describe(at)}: {skipped[at].detail}" for at in needed]
        self.images.refuse(problems, "cannot be read. Restore them.")

    def require_some(self, *, detected: bool) -> None:
        """Refuse a set in which no image has an embedding. `detected` says that it was taken for photos."""
        if not len(self.found):
            first = f"{self.images.describe(0)}: {self.skipped()[0]}"
            remedy = (
                "If they are aligned crops, add --aligned." if detected else "Run `svface inspect` on it."
            )
            raise InputError(
                f"{self.images.path}: none of its {len(self.raw):,} photos gave a face ({first}). {remedy}"
            )

    def warn(self, embedder: Embedder) -> None:
        """Warn of odd crops, of photos that may not be upright, and of embeddings that are all alike."""
        warn_of_sizes(int(self.facts["unusual"].sum()), len(self.images))
        if doubtful := self.names_with("doubtful"):
            text = "%d photo(s) may not be upright, and were taken as they are: %s"
            log.warning(text, len(doubtful), examples(doubtful))
        embedder.unit(self.raw[self.found[:ROWS_AT_ONCE]])  # for its warning


def embed_images(
    extractor: Extractor,
    images: ImageSet,
    job: Job,
    cache: Path | None = None,
    *,
    show: bool = True,
    main_only: bool = False,
) -> Embeddings:
    """Embed a set across the ranks. All get the facts, and unless it is for `main_only`, the embeddings."""
    # Its pages take no memory until they are written.
    raw = np.zeros((len(images), extractor.embedder.dim), np.float32)
    facts, work = np.empty(len(images), extractor.facts_type), partial(extractor.blocks, images)
    for block, rows in run_pass(images, job, "Embedding", work, cache, show=show):
        if not block.start and not extractor.detector and rows["facts"]["unusual"].sum() > len(rows) / 2:
            require_aligned(images)
        facts[block.start : block.stop] = rows["facts"]
        if job.is_main or not main_only:
            raw[block.start : block.stop] = rows["raw"]
    return Embeddings(images, raw, facts)


def seem_photos(images: ImageSet, side: int) -> bool:
    """Return whether most of a sample of the images have neither a crop's size nor a model's `side`."""
    are_photos = []
    for at in range(0, len(images), len(images) // SAMPLED + 1):
        with suppress(CorruptImage):
            are_photos.append(check_header(images.read(at)) not in (*CROP_SIZES, (side, side)))
    return sum(are_photos) > len(are_photos) / 2


def refuse_collapse(
    embedder: Embedder, faces: ImageSet | Embeddings, subject: object, prefix: str = "--"
) -> None:
    """Refuse a model that gives synthetic faces, and a sample of `faces` too, nearly one embedding.

    `prefix` stands before the names of the options that set its preprocessing.
    """
    if isinstance(faces, ImageSet):
        if not embedder.collapse(1.0):
            return
        faces = embed_images(Extractor(embedder), faces.sample(SAMPLED), Job.without_torch(), show=False)
    rows = normalise(faces.raw[faces.found[:ROWS_AT_ONCE]])
    if cause := embedder.collapse(mean_cosine(rows.sum(0), len(rows)) if len(rows) > 1 else 1.0):
        raise InputError(f"{subject}: {cause.replace('--', prefix)}")


def unit_or_zero(embedder: Embedder, rows: np.ndarray) -> np.ndarray:
    """Return a block's embeddings as they are kept on disk: unit rows of float16, or else zeros.

    Those stand for a skip, and for a face that was rated too poor.
    """
    embeddings = np.zeros(rows["raw"].shape, np.float16)
    found = (rows["facts"]["reason"] == b"") & (rows["facts"]["rating"]["cause"] == 0)
    embeddings[found] = embedder.unit(rows["raw"][found])
    return embeddings


def normalise(raw: np.ndarray) -> np.ndarray:
    """L2-normalise the rows in place, since there may be gigabytes of them."""
    raw /= np.sqrt(np.einsum("ij,ij->i", raw, raw))[:, None]
    return raw


def move_up(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return table[rows] for ascending rows, in the table's own memory."""
    if len(rows) == len(table):
        return table
    for start in range(0, len(rows), ROWS_AT_ONCE):
        part = rows[start : start + ROWS_AT_ONCE]
        table[start : start + len(part)] = table[part]
    return table[: len(rows)]


def warn_of_sizes(unusual: int, total: int) -> None:
    if unusual:
        text = "%d of %d images have an unusual size and were resized. They should be aligned face crops."
        log.warning(text, unusual, total)


def examples(names: list[str]) -> str:
    """Return the first few names, for a message."""
    return ", ".join(names[:3]) + ", ..." * (len(names) > 3)
