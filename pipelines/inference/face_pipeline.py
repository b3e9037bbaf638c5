"""A detector, a model and its stored thresholds together. `Recognizer` and galleries are built on it."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ..data.photos.images import resize
from ..data.photos.template import TEMPLATE, TEMPLATE_SIDE
from ..detect.detector import Detector
from ..models.files.thresholds import HOW_TO_MEASURE, Threshold, Thresholds, rate_in_words
from ..runtime.errors import InputError
from .cropping import NO_FACE, Portrait, Skip, crop_all, crop_photos, doubt_about
from .embedder import Embedder
from .main_face import MainFace
from .quality import CAUSES, pixel_statistics
from .unaligned import is_unaligned

log = logging.getLogger(__name__)

Found = tuple[str, list[Portrait] | Skip]
"""A photo's name, and its faces or why it has none."""


class NoThreshold(InputError):
    """No threshold is known for a false-accept rate. The message says how to get one."""


@dataclass(frozen=True, eq=False)
class Face:
    box: np.ndarray
    """x1, y1, x2, y2 in the pixels of the photo as it was given."""
    landmarks: np.ndarray
    """[5, 2]: the eyes, the nose and the corners of the mouth."""
    score: float
    """The detector's."""
    crop: np.ndarray
    """Aligned and upright, as RGB uint8."""
    embedding: np.ndarray
    """L2-normalised."""
    quality: float
    """From 0 to 1, for this model. Below 0.5 the face is too poor for a verdict."""
    poor: str | None
    """Why it is too poor, or None."""


@dataclass(frozen=True)
class FacePipeline:
    model: Path
    embedder: Embedder
    detector: Detector | None
    """None if the photos are aligned crops."""
    detector_name: str
    flip: bool

    def portraits(self, pixels: np.ndarray, name: str, *, only_main: bool = False) -> list[Portrait] | Skip:
        side, (height, width) = self.embedder.side, pixels.shape[:2]
        if not self.detector:
            if (height, width) not in self.embedder.usual_sizes:
                if is_unaligned(pixels):
                    return Skip(NO_FACE, "it is a whole photo, and was given as an aligned crop")
                log.warning("%s: has an unusual size and was resized. It should be an aligned crop.", name)
            landmarks = np.column_stack([TEMPLATE.real * width, TEMPLATE.imag * height]) / TEMPLATE_SIDE
            return [Portrait(pixels, MainFace(np.array([0.0, 0, width, height]), 1.0, landmarks, 1, 0))]
        if only_main:
            (main,) = crop_photos(self.detector, [pixels], side)
            found = main if isinstance(main, Skip) else [main]
        else:
            found = crop_all(self.detector, pixels, side)
        if not isinstance(found, Skip) and found[0].face.doubtful:
            log.warning("%s: may not be upright, and was taken as it is. Check it.", name)
        return found

    def faces(self, photos: Sequence[Found]) -> list[list[Face]]:
        found = [[] if isinstance(portraits, Skip) else portraits for _, portraits in photos]
        names = [name for (name, _), portraits in zip(photos, found, strict=True) for _ in portraits]
        every = [portrait for portraits in found for portrait in portraits]
        crops = [resize(crop, self.embedder.side) for crop, _ in every]
        rows, doubts = self.embed(crops, names), [doubt_about(face, self.detector) for _, face in every]
        ratings = self.embedder.quality.rate(
            rows, np.array(list(map(pixel_statistics, crops))), np.array(doubts)
        )
        faces = (
            Face(face.box, face.landmarks, face.score, crop, row, quality, CAUSES[cause] or None)
            for (crop, face), row, (quality, cause) in zip(every, rows, ratings.tolist(), strict=True)
        )
        return [list(itertools.islice(faces, len(portraits))) for portraits in found]

    def embed(self, crops: Iterable[np.ndarray], names: Sequence[str]) -> np.ndarray:
        return self.embedder.unit(self.embedder.checked(self.embedder.raw(crops, flip=self.flip), names))

    def operating_point(self, far: float | None) -> Threshold:
        """Return the stored threshold with the highest rate up to `far`, or else up to its default rate."""
        require_rate(far)
        if self._mismatch:
            raise NoThreshold(f"{self.model}: {self._mismatch}")
        if not (stored := self.thresholds):
            raise NoThreshold(
                f"{self.model}: has no stored threshold. Measure some on labelled photos like yours with "
                f"{HOW_TO_MEASURE}."
            )
        self.require_no_collapse(min(point.cosine for point in stored.points))
        if not (point := stored.at(far := far or stored.far)):
            raise NoThreshold(
                f"{self.model}: has thresholds down to FAR {stored.lowest_far:g}, and "
                f"none for {far:.3g}. That takes {1 / far:,.0f} impostor pairs or more in {HOW_TO_MEASURE}. "
                f"With --far {stored.lowest_far:g} it accepts {rate_in_words(stored.lowest_far)}."
            )
        return point

    def require_no_collapse(self, cosine: float) -> None:
        """Refuse all verdicts of a collapsed model. `cosine` is typical of strangers, or 1 if unknown."""
        if cause := self.embedder.collapse(cosine):
            raise NoThreshold(f"{self.model}: {cause}")

    @cached_property
    def thresholds(self) -> Thresholds | None:
        """The model's stored thresholds, if they were measured as this pipeline embeds."""
        if isinstance(stored := self.embedder.thresholds, InputError):
            raise stored
        if self._mismatch:
            log.warning("%s: %s", self.model, self._mismatch)
            return None
        if stored and (then := stored.measured_on.precision) != self.embedder.precision:
            text = "%s: its thresholds were measured in %s, and it now computes in %s."
            log.warning(text, self.model, then, self.embedder.precision)
        return stored

    @property
    def _mismatch(self) -> str:
        stored, given = self.embedder.thresholds, str(self.embedder.preprocessing)
        if not isinstance(stored, Thresholds):
            return ""
        found = ", and ".join(
            stored.differences(preprocessing=given, flip=self.flip, detector=self.detector_name)
        )
        return (
            found and f"its thresholds were {found}, so they do not apply. Use it so, or measure them again."
        )


def require_rate(far: float | None) -> None:
    if far is not None and not 0 < far < 1:
        raise InputError(f"far: {far!r} is no rate. Give a fraction above 0 and below 1, such as 1e-3.")
