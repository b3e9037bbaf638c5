"""Faces in photos of any size, from a network that takes batches of one size."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ..data.images import shrunk
from .choice import MIN_SCORE, SIDE
from .faces import Faces

MULTIPLE = 32
# Networks know faces up to about their training crop. Larger ones are found in a second, smaller view.
LARGEST_FACE, SMALL_VIEW, LEAST_FACE_IN_SMALL_VIEW = 256, 192, 48


class Proposer(Protocol):
    """Threads may share one."""

    fixed_size: tuple[int, int] | None
    """The only height and width that it takes, if so."""
    has_landmarks: bool
    most_overlap: float
    """The IoU above which two of its boxes are one face."""

    def __call__(self, images: np.ndarray, min_score: float) -> list[Faces]:
        """For uint8 NHWC RGB, every anchor's face that reaches `min_score`."""


class Landmarker(Protocol):
    def __call__(self, photo: np.ndarray, boxes: np.ndarray) -> np.ndarray: ...


class _View(NamedTuple):
    photo: int
    pixels: np.ndarray
    sides: tuple[float, float]
    """Of the faces that this view answers for."""


@dataclass(frozen=True)
class Detector:
    proposer: Proposer
    landmarker: Landmarker | None = None
    side: int = SIDE
    """A larger photo is shrunk to this longer side."""
    min_score: float = MIN_SCORE

    def detect(self, photos: Sequence[np.ndarray]) -> list[Faces]:
        """For uint8 RGB photos. What is found in one does not depend on the others."""
        batches = defaultdict(list)
        for index, photo in enumerate(photos):
            for view in self._views(index, photo):
                padded = tuple(-(-side // MULTIPLE) * MULTIPLE for side in view.pixels.shape[:2])
                batches[self.proposer.fixed_size or padded].append(view)

        found: list[list[Faces]] = [[] for _ in photos]
        for size, views in sorted(batches.items()):
            images = np.zeros((len(views), *size, 3), np.uint8)
            for image, view in zip(images, views, strict=True):
                image[: view.pixels.shape[0], : view.pixels.shape[1]] = view.pixels
            for view, faces in zip(views, self.proposer(images, self.min_score), strict=True):
                faces = faces.rows((faces.sides > view.sides[0]) & (faces.sides <= view.sides[1]))
                factors = np.divide(photos[view.photo].shape[1::-1], view.pixels.shape[1::-1])
                found[view.photo].append(faces.scaled(factors))
        return [self._finish(photo, Faces.joined(parts)) for photo, parts in zip(photos, found, strict=True)]

    def _views(self, index: int, photo: np.ndarray) -> list[_View]:
        room = self.proposer.fixed_size or (self.side, self.side)
        pixels = shrunk(photo, min(room[0] / photo.shape[0], room[1] / photo.shape[1]))
        views, least = [], 0
        while (longer := max(pixels.shape[:2])) > LARGEST_FACE:
            views.append(_View(index, pixels, (least, LARGEST_FACE)))
            pixels, least = shrunk(pixels, max(SMALL_VIEW / longer, 1 / 4)), LEAST_FACE_IN_SMALL_VIEW
        return [*views, _View(index, pixels, (least, np.inf))]

    def _finish(self, photo: np.ndarray, faces: Faces) -> Faces:
        faces = faces.merged(self.proposer.most_overlap)
        if self.landmarker and len(faces.boxes):
            return faces._replace(landmarks=self.landmarker(photo, faces.boxes))
        return faces
