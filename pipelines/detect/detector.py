"""Faces in photos of any size, from a network that takes batches of one size."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..data.images import shrunk
from .choice import MIN_SCORE, SIDE
from .faces import Faces

MULTIPLE = 32
# Networks know faces up to about their training crop. Larger ones are found in a second, smaller view.
LARGEST_FACE, SMALL_VIEW, LEAST_FACE_IN_SMALL_VIEW = 256, 192, 48
# In the first view such a face still leaves a large box, with a low score.
TRACE_SIDE, TRACE_SCORE = 160, 0.15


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


@dataclass(frozen=True)
class Detector:
    proposer: Proposer
    landmarker: Landmarker | None = None
    side: int = SIDE
    """A larger photo is shrunk to this longer side."""
    min_score: float = MIN_SCORE

    def detect(self, photos: Sequence[np.ndarray]) -> list[Faces]:
        """For uint8 RGB photos. What is found in one does not depend on the others."""
        found: list[list[Faces]] = [[] for _ in photos]
        room, least_side = self.proposer.fixed_size or (self.side, self.side), 0
        views = {at: shrunk(photo, min(np.divide(room, photo.shape[:2]))) for at, photo in enumerate(photos)}
        while views:
            smaller = {}
            for at, faces in self._propose(views):
                view, sides = views[at], faces.sides
                kept = (faces.scores >= self.min_score) & (sides > least_side)
                if _may_hide_a_large_face(view, faces):
                    smaller[at] = shrunk(view, max(SMALL_VIEW / max(view.shape[:2]), 1 / 4))
                    kept &= sides <= LARGEST_FACE
                factors = np.divide(photos[at].shape[1::-1], view.shape[1::-1])
                found[at].append(faces.rows(kept).scaled(factors))
            views, least_side = smaller, LEAST_FACE_IN_SMALL_VIEW
        return [self._finish(photo, Faces.joined(parts)) for photo, parts in zip(photos, found, strict=True)]

    def _propose(self, views: dict[int, np.ndarray]) -> Iterator[tuple[int, Faces]]:
        """In a batch for each padded size."""
        batches: dict[tuple[int, ...], dict[int, np.ndarray]] = defaultdict(dict)
        for at, view in views.items():
            padded = tuple(-(-side // MULTIPLE) * MULTIPLE for side in view.shape[:2])
            batches[self.proposer.fixed_size or padded][at] = view
        for size, batch in batches.items():
            images = np.zeros((len(batch), *size, 3), np.uint8)
            for image, view in zip(images, batch.values(), strict=True):
                image[: view.shape[0], : view.shape[1]] = view
            yield from zip(batch, self.proposer(images, min(self.min_score, TRACE_SCORE)), strict=True)

    def _finish(self, photo: np.ndarray, faces: Faces) -> Faces:
        faces = faces.merged(self.proposer.most_overlap)
        if self.landmarker and len(faces.boxes):
            return faces._replace(landmarks=self.landmarker(photo, faces.boxes))
        return faces


def _may_hide_a_large_face(view: np.ndarray, faces: Faces) -> bool:
    traces = (faces.sides > TRACE_SIDE) & (faces.scores >= TRACE_SCORE)
    return max(view.shape[:2]) > LARGEST_FACE and bool(traces.any() or not (faces.scores >= MIN_SCORE).any())
