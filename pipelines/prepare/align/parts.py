"""The unit of work: a fixed range of the plan's photos, which is written atomically."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from ...data.formats.aligned import part_file
from ...data.formats.recordio import HEADER, frame
from ...data.formats.stamps import short_digest
from ...data.photos.folders import UNFINISHED
from ...data.photos.images import CorruptImage, encode_jpeg
from ...detect.detector import Detector
from ...detect.stream import PhotoFile, read_photo
from ...inference.cropping import NO_FACE, UNREADABLE, Portrait, Skip, crop_at, crop_files
from ...runtime.blocks import even_blocks
from ...runtime.files import atomic
from ...runtime.outages import Patience
from .earlier import EarlierCrops
from .outcomes import NO_PERSON, Encoded, Outcome, Photo
from .plan import POINTS, AlignmentPlan
from .storage import PhotoStorage

MIN_PHOTOS, SHEET_CROPS = 32, 96


class Receipt(BaseModel):
    """What became of a part's photos. It is written after the part."""

    size: int = 0
    labels: list[int] = []
    skipped: list[tuple[int, str, str]] = []
    """Each photo's number, reason and detail."""
    samples: list[tuple[int, int, int]] = []
    """Records for the contact sheet: each one's place on it, start and end."""
    turned: dict[int, int] = {}
    """The degrees by which photos were rotated, keyed by their numbers."""
    doubtful: list[int] = []
    stamps: list[str] = []
    """Each photo's row of stamps.npy, in hexadecimal."""


def part_ranges(photos: int) -> list[range]:
    """Cut the photos into parts by their number alone, so that a job can resume with any world size."""
    return even_blocks(photos, MIN_PHOTOS)


def receipt_file(out: Path, part: int) -> Path:
    return out / UNFINISHED / f"{part:06}.json"


def is_done(out: Path, part: int, plan: AlignmentPlan, storage: PhotoStorage) -> bool:
    """Return whether a part is whole on disk, and none of its unreadable photos can be read by now."""
    try:
        receipt = Receipt.model_validate_json(receipt_file(out, part).read_bytes())
        if part_file(out, part).stat().st_size != receipt.size:
            return False
    except (OSError, ValueError):
        return False
    unread = (number for number, reason, _ in receipt.skipped if reason == UNREADABLE)
    return not any(storage.is_back(plan.path(number)) for number in unread)


@dataclass(frozen=True)
class Cropper:
    """Turns batches of photos into their outcomes. It may be called from several threads."""

    storage: PhotoStorage
    patience: Patience
    detector: Detector | None
    side: int
    min_face: int
    earlier: EarlierCrops | None

    def __call__(self, photos: list[Photo]) -> Iterator[Outcome]:
        # Before the photos are read, so that a change meanwhile shows in the next update.
        stamps = self.patience.retry_on_outage(partial(self.storage.stamps, photos))
        files = [partial(self._read, *each) for each in zip(photos, stamps, strict=True)]
        found = list(self.earlier.outcomes(stamps, files)) if self.earlier else [None] * len(photos)
        new = [at for at, photo in enumerate(photos) if not found[at] and photo.label is not None]
        crops = self._crops([photos[at] for at in new], [files[at] for at in new])
        for photo, stamp, earlier in zip(photos, stamps, found, strict=True):
            if photo.label is None:
                stamp["content"] = b""
                yield Outcome(photo, stamp, NO_PERSON, is_new=False)
            else:
                yield Outcome(photo, stamp, earlier or _encoded(next(crops)), is_new=not earlier)

    def _crops(self, photos: list[Photo], files: list[PhotoFile]) -> Iterator[Portrait | np.ndarray | Skip]:
        if self.detector:
            return crop_files(self.detector, files, self.side, self.min_face)
        return map(self._by_landmarks, files, photos)

    def _read(self, photo: Photo, stamp: np.void) -> bytes:
        file = self.patience.retry_on_outage(partial(self.storage.read, photo.path, photo.was_there))
        stamp["content"] = short_digest(file)
        self.storage.refuse_erased(photo.path, stamp["content"])
        return file

    def _by_landmarks(self, file: PhotoFile, photo: Photo) -> np.ndarray | Skip:
        if isinstance(pixels := read_photo(file), CorruptImage):
            return Skip(UNREADABLE, str(pixels))
        if photo.points is None:
            return Skip(NO_FACE, "it is not in the list of landmarks")
        return crop_at(pixels, np.reshape(POINTS.unpack(photo.points), (5, 2)), self.side, self.min_face)


def _encoded(found: Portrait | np.ndarray | Skip) -> Encoded | Skip:
    if isinstance(found, Portrait):
        return Encoded(encode_jpeg(found.crop), found.face.turn, found.face.doubtful)
    return found if isinstance(found, Skip) else Encoded(encode_jpeg(found))


def write_part(out: Path, part: int, outcomes: Iterable[Outcome], photos_in_all: int) -> int:
    """Write a part and then its receipt. Return the number of photos that were aligned for it."""
    receipt, sheet_stride, sampled, aligned = Receipt(), -(-photos_in_all // SHEET_CROPS), -1, 0
    with atomic(part_file(out, part)) as draft, draft.open("wb") as records:
        for photo, stamp, crop, is_new in outcomes:
            receipt.stamps.append(stamp.tobytes().hex())
            aligned += is_new
            if isinstance(crop, Skip):
                receipt.skipped.append((photo.number, *crop))
                continue
            start = records.tell()
            records.write(frame(HEADER.pack(0, photo.label, photo.number, 0) + crop.jpeg))
            if crop.turn:
                receipt.turned[photo.number] = crop.turn
            if crop.doubtful:
                receipt.doubtful.append(photo.number)
            if photo.label is not None and [photo.label] != receipt.labels[-1:]:
                receipt.labels.append(photo.label)
            if photo.number // sheet_stride > sampled:
                sampled = photo.number // sheet_stride
                receipt.samples.append((sampled, start, records.tell()))
        receipt.size = records.tell()
    with atomic(receipt_file(out, part)) as draft:
        draft.write_text(receipt.model_dump_json())
    return aligned
