"""A second detection pass over one face, with several augmented views of it tiled into one small image.

The face gets the size and the margin at which detectors work best, wherever it was and however much of it
the photo cuts off.
"""

from typing import NamedTuple

import cv2
import numpy as np

from ..data.photos.images import warped
from .faces import MIRRORED, Faces

COLUMNS = 2
MAX_OFFSET, MIN_SIDE = 0.3, 0.55  # for a proposal to match the face, relative to the face's side


class View(NamedTuple):
    degrees: int = 0
    """The clockwise rotation."""
    mirrored: bool = False


class Layout(NamedTuple):
    tile: int
    face: int
    """The longer side of the face's box in a tile."""
    views: tuple[View, ...]


class Sightings(NamedTuple):
    """One face as each view shows it. Where a view shows none, its score is 0 and its landmarks are NaN."""

    scores: np.ndarray
    landmarks: np.ndarray

    def consensus(self) -> np.ndarray:
        """Return the score-weighted mean of the landmarks."""
        weights = self.scores[self.scores > 0] ** 4
        return np.tensordot(weights / weights.sum(), self.landmarks[self.scores > 0], 1)


class CloseUp:
    def __init__(self, photo: np.ndarray, box: np.ndarray, layout: Layout, degrees: float = 0) -> None:
        """Lay out the views of the face in `box` as one picture.

        `degrees` rotates the face clockwise before each view's own rotation.
        """
        self._layout, tile, count = layout, layout.tile, len(layout.views)
        self._scale = layout.face / max(*(box[2:] - box[:2]), 1)
        self._corners = tile * np.column_stack(np.divmod(np.arange(count), COLUMNS)[::-1])
        centre = (box[:2] + box[2:]) / 2
        self._maps = [self._into_tile(centre, view, degrees) for view in layout.views]
        self.picture = np.zeros((tile * -(-count // COLUMNS), tile * COLUMNS, 3), np.uint8)
        # Rotations by 90 degrees and mirror images only move pixels, so they share a warp.
        tilts = {view.degrees % 90 for view in layout.views}
        warps = {tilt: warped(photo, self._into_tile(centre, View(tilt), degrees), tile) for tilt in tilts}
        for (left, top), view in zip(self._corners, layout.views, strict=True):
            pixels = np.rot90(warps[view.degrees % 90], -(view.degrees // 90))
            self.picture[top : top + tile, left : left + tile] = pixels[:, ::-1] if view.mirrored else pixels

    def sightings(self, proposals: Faces) -> Sightings:
        """Return the face in the photo's pixels, from the network's proposals for `picture`."""
        centres, face = (proposals.boxes[:, :2] + proposals.boxes[:, 2:]) / 2, self._layout.face
        offsets = np.abs(centres - self._corners[:, None] - self._layout.tile / 2).max(2)
        # [views, proposals]: a proposal's score in the view whose face it is, and otherwise 0.
        votes = ((offsets < MAX_OFFSET * face) & (proposals.sides > MIN_SIDE * face)) * proposals.scores
        landmarks = np.full((len(votes), 5, 2), np.nan)
        for at in np.flatnonzero(votes.any(1)).tolist():
            points = np.tensordot(votes[at] ** 2 / (votes[at] ** 2).sum(), proposals.landmarks, 1)
            points = points[MIRRORED] if self._layout.views[at].mirrored else points
            back = cv2.invertAffineTransform(self._maps[at])
            landmarks[at] = (points - self._corners[at]) @ back[:, :2].T + back[:, 2]
        return Sightings(votes.max(1, initial=0), landmarks)

    def _into_tile(self, centre: np.ndarray, view: View, degrees: float) -> np.ndarray:
        turn = self._scale * np.exp(1j * np.radians(degrees + view.degrees))
        linear = np.array([[turn.real, -turn.imag], [turn.imag, turn.real]])
        linear[0] *= -1 if view.mirrored else 1
        return np.column_stack([linear, (self._layout.tile - 1) / 2 - linear @ centre])
