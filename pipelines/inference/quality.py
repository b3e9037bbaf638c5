"""Face quality: whether a face holds enough for a model to recognise it.

Faces that a model cannot recognise gather in a few places of its space, and match each other there (Deng et
al., "Harnessing Unrecognizable Faces for Improving Face Recognition", 2021). Degraded synthetic faces find
those places. A face's quality falls with its cosine to the nearest, and with the defect that its pixels show.
scripts/studies/face-quality measures the rule.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self
from zipfile import BadZipFile

import cv2
import numpy as np

from .. import __version__
from ..data.photos.images import resize
from ..data.photos.template import TEMPLATE_SIDE
from ..runtime.errors import InputError
from ..runtime.expiry import remove_old
from ..runtime.files import atomic
from ..runtime.hardware.machine import cache_folder

Embed = Callable[[Sequence[np.ndarray]], np.ndarray]
"""Maps crops to raw embeddings."""

MIN_QUALITY = 0.5
POOR = "too poor"
CAUSES = (
    "",
    "the face is too blurred or too small to recognise",
    "the face is too dark or too faint to recognise",
    "the face is too heavily compressed to recognise",
    "the detector is not sure that it is a face",
    "the photo may not be upright",
)
BLURRED, UNSURE, NOT_UPRIGHT = 1, 4, 5
RATING = np.dtype([("quality", "<f4"), ("cause", "u1")])
"""`quality` runs from 0 to 1. `cause` is an index into `CAUSES`, and 0 from `MIN_QUALITY` on."""

PROBES = 8
FACE = np.s_[32:104, 28:84]  # from the brows to the chin
# These were chosen on LFW's development-train people and every other family of Families in the Wild.
SHARP_DETAIL, CLEAR_CONTRAST = 0.66, 30.0
DEFECT_WEIGHTS = 3.0, 1.2, 2.25
LIMIT = 0.33
# Drawn faces have no texture, so blur moves their embeddings far less than real ones in a weak model.
FULL_HARM_OF_BLUR = 0.1
# A weak model puts good faces near the centres too, so its limit rises. Past 1 only the pixels can reach it.
SIGMAS, HIGHEST_LIMIT = 3, 1.1


def pixel_statistics(crop: np.ndarray) -> tuple[float, float, float]:
    """Return a crop's fine detail relative to its coarse one, its contrast, and its share of flat pixels."""
    grey = cv2.cvtColor(resize(crop, TEMPLATE_SIDE), cv2.COLOR_RGB2GRAY)
    half = cv2.pyrDown(grey[FACE].astype(np.float32))  # without most of a camera's noise
    soft = cv2.GaussianBlur(half, (5, 5), 1)
    detail = cv2.norm(half, soft) / (cv2.norm(soft, cv2.GaussianBlur(soft, (9, 9), 2)) + 1e-3)
    edges = cv2.morphologyEx(grey[FACE], cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    return detail, float(cv2.meanStdDev(grey)[1][0, 0]), 1 - cv2.countNonZero(edges) / edges.size


@dataclass(frozen=True)
class QualityModel:
    """How one recognition model responds to blur, darkness and compression. Each array has a row for each."""

    centres: np.ndarray
    """Where its embeddings of such faces gather."""
    weights: np.ndarray
    """What the defect in a face's pixels adds to its cosine to the centre, or 0 if the model ignores it."""
    limits: np.ndarray
    """The sum above which a face is too poor."""
    sharp_detail: float

    @classmethod
    def probe(cls, embed: Embed, side: int) -> Self:
        """Measure a model that takes crops of `side`."""
        rows, kept = _probes(embed, side)
        rows = _unit(rows).reshape(PROBES, -1, rows.shape[1])
        sharp, poor = rows[:, 0], rows[:, 1:]
        centres = _unit(poor.mean(0))
        harms = (1 - np.einsum("pd,pkd->k", sharp, poor) / PROBES).clip(0, 1)
        nearness = sharp @ centres.T
        limits = np.clip(nearness.mean(0) + SIGMAS * nearness.std(0), LIMIT, HIGHEST_LIMIT)
        harms[0] = min(harms[0] / FULL_HARM_OF_BLUR, 1) * limits[0] / LIMIT  # a high limit excuses no blur
        return cls(centres, harms * DEFECT_WEIGHTS, limits, SHARP_DETAIL * kept)

    def rate(self, embeddings: np.ndarray, statistics: np.ndarray, doubts: np.ndarray) -> np.ndarray:
        """Return a `RATING` for each face, from its `pixel_statistics` and the detector's doubt, a cause."""
        detail, contrast, flatness = np.reshape(statistics, (-1, 3)).T
        defects = np.column_stack([self.sharp_detail - detail, 1 - contrast / CLEAR_CONTRAST, flatness])
        risks = _unit(embeddings) @ self.centres.T + defects.clip(0) * self.weights
        margins = self.limits - risks
        ratings = np.zeros(len(margins), RATING)
        ratings["quality"] = np.clip(MIN_QUALITY + margins.min(1), 0, 1)
        ratings["cause"] = np.where(ratings["quality"] < MIN_QUALITY, BLURRED + margins.argmin(1), doubts)
        ratings["quality"][doubts > 0] = 0
        return ratings


def _probes(embed: Embed, side: int) -> tuple[np.ndarray, float]:
    """Return embeddings of drawn faces, sharp and degraded, and the share of their detail that `side` keeps.

    They are cached for each model, which is known by its exact embedding of a fixed pattern.
    """
    known_by = embed([np.resize(np.arange(251, dtype=np.uint8), (TEMPLATE_SIDE, TEMPLATE_SIDE, 3))]).tobytes()
    file = cache_folder() / "probes" / hashlib.sha256(known_by + f"{side},{__version__}".encode()).hexdigest()
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(file) as arrays:
        return arrays["rows"], float(arrays["kept"])
    from ..data.synthetic_photos import stranger_crops

    crops = stranger_crops(PROBES)
    rows = embed([each for crop in crops for each in (crop, *_degraded(crop))])
    kept = np.mean([pixel_statistics(resize(crop, side))[0] / pixel_statistics(crop)[0] for crop in crops])
    remove_old(file.parent.glob("*"))
    with suppress(InputError), atomic(file) as draft, draft.open("wb") as new:
        np.savez(new, rows=rows, kept=kept)
    return rows, float(kept)


def _degraded(crop: np.ndarray) -> list[np.ndarray]:
    compressed = cv2.imdecode(cv2.imencode(".jpg", crop, [cv2.IMWRITE_JPEG_QUALITY, 2])[1], cv2.IMREAD_COLOR)
    assert compressed is not None
    return [cv2.GaussianBlur(crop, (0, 0), 4), crop // 12, compressed]


def _unit(rows: np.ndarray) -> np.ndarray:
    """L2-normalise the rows. One that is zero or not finite, as a black probe's may be, becomes zero."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(rows / np.linalg.norm(rows, axis=1, keepdims=True), posinf=0, neginf=0)
