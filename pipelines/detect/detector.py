"""Detecting faces in photos of any size, with a network whose batches each have one image size."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..data.photos.given import Photo, named_pixels
from ..data.photos.images import shrunk
from .choice import MIN_SCORE, SIDE
from .close_ups import CloseUp, Sightings
from .faces import Faces

MULTIPLE = 32
# Networks know faces up to about their training crop. Larger ones are found in a second, smaller view.
LARGEST_FACE, SMALL_VIEW, LEAST_FACE_IN_SMALL_VIEW = 256, 192, 48
# In the first view such a face still leaves a large box, with a low score.
TRACE_SIDE, TRACE_SCORE = 160, 0.15


class Proposer(Protocol):
    """A network with the decoding of its anchors. It is thread-safe."""

    fixed_size: tuple[int, int] | None
    """The input height and width, if the network has fixed ones."""
    has_landmarks: bool
    most_overlap: float
    """The IoU threshold of non-maximum suppression."""
    sure_score: float
    """Most clear, upright faces reach it, and hardly any that lie on their side or upside down."""

    def __call__(self, images: np.ndarray, min_score: float) -> list[Faces]:
        """Return the proposals that reach `min_score`, for each image of a uint8 NHWC RGB batch."""


Landmarker = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps a photo and its boxes to their landmarks."""


@dataclass(frozen=True)
class Detector:
    proposer: Proposer
    landmarker: Landmarker | None = None
    side: int = SIDE
    """A larger photo is shrunk to this longer side."""
    min_score: float = MIN_SCORE
    stamp: bytes = b""
    """The `detector_stamp` of its files when it was opened."""

    def detect(self, photos: Photo | Sequence[Photo]) -> list[Faces]:
        """Find the faces in each photo independently. Photos may have any form that `Recognizer` takes."""
        photos = [pixels for _, pixels in named_pixels(photos)]
        return list(map(self._merge_proposals, photos, self._search(photos)))

    def scale(self, photo: np.ndarray) -> float:
        """Return the factor by which a photo is resized for the network."""
        return min(1, *np.divide(self.proposer.fixed_size or (self.side, self.side), photo.shape[:2]))

    def look_at(self, close_ups: Sequence[CloseUp]) -> list[Sightings]:
        """Return each close-up's face, as each of its views shows it."""
        room = self.proposer.fixed_size or (np.inf, np.inf)
        pictures = [each.picture for each in close_ups]
        views = {at: shrunk(each, min(np.divide(room, each.shape[:2]))) for at, each in enumerate(pictures)}
        found = {at: _in_photo_pixels(faces, views[at], pictures[at]) for at, faces in self._propose(views)}
        return [each.sightings(found[at]) for at, each in enumerate(close_ups)]

    def _search(self, photos: Sequence[np.ndarray]) -> list[Faces]:
        """Return each photo's proposals, also from smaller views where it may show a very large face."""
        found: list[list[Faces]] = [[] for _ in photos]
        views, least_side = {at: shrunk(photo, self.scale(photo)) for at, photo in enumerate(photos)}, 0
        while views:
            smaller = {}
            for at, faces in self._propose(views):
                view, sides = views[at], faces.sides
                kept = (sides > least_side) & (faces.scores >= self.min_score)
                if _may_hide_a_large_face(view, faces):
                    smaller[at] = shrunk(view, max(SMALL_VIEW / max(view.shape[:2]), 1 / 4))
                    kept &= sides <= LARGEST_FACE
                found[at].append(_in_photo_pixels(faces.rows(kept), view, photos[at]))
            views, least_side = smaller, LEAST_FACE_IN_SMALL_VIEW
        return [Faces.joined(parts) for parts in found]

    def _propose(self, views: dict[int, np.ndarray]) -> Iterator[tuple[int, Faces]]:
        """Run the network, with one batch for each padded size."""
        batches: dict[tuple[int, ...], dict[int, np.ndarray]] = defaultdict(dict)
        for at, view in views.items():
            padded = tuple(-(-side // MULTIPLE) * MULTIPLE for side in view.shape[:2])
            batches[self.proposer.fixed_size or padded][at] = view
        for size, batch in batches.items():
            images = np.zeros((len(batch), *size, 3), np.uint8)
            for image, view in zip(images, batch.values(), strict=True):
                image[: view.shape[0], : view.shape[1]] = view
            yield from zip(batch, self.proposer(images, min(self.min_score, TRACE_SCORE)), strict=True)

    def _merge_proposals(self, photo: np.ndarray, faces: Faces) -> Faces:
        faces = faces.merged(self.proposer.most_overlap)
        if self.landmarker and len(faces.boxes):
            return faces._replace(landmarks=self.landmarker(photo, faces.boxes))
        return faces


def _in_photo_pixels(faces: Faces, view: np.ndarray, photo: np.ndarray) -> Faces:
    return faces.scaled(np.divide(photo.shape[1::-1], view.shape[1::-1]))


def _may_hide_a_large_face(view: np.ndarray, faces: Faces) -> bool:
    traces = (faces.sides > TRACE_SIDE) & (faces.scores >= TRACE_SCORE)
    return max(view.shape[:2]) > LARGEST_FACE and bool(traces.any() or not (faces.scores >= MIN_SCORE).any())
