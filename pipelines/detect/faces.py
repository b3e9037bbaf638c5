"""The detections in one image, and non-maximum suppression."""

from typing import NamedTuple, Self

import cv2
import numpy as np

from .boxes.overlap import pixel_iou

VOTING_IOU, MOST_VOTED_ON = 0.5, 100
MIRRORED = [1, 0, 2, 4, 3]  # the order of a mirror image's landmarks


class Faces(NamedTuple):
    boxes: np.ndarray
    """[faces, 4] as x1, y1, x2, y2 in pixels."""
    scores: np.ndarray
    """[faces], from 0 to 1."""
    landmarks: np.ndarray
    """[faces, 5, 2]: the eyes, the nose and the mouth's corners, the picture's left first. NaN if unknown."""

    @classmethod
    def joined(cls, parts: "list[Faces]") -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def sides(self) -> np.ndarray:
        """The longer side of each box, or 0 if it has no area."""
        width, height = (self.boxes[:, 2:] - self.boxes[:, :2]).T
        return np.maximum(width, height) * (np.minimum(width, height) > 0)

    def rows(self, which: np.ndarray | slice) -> Self:
        return type(self)(*(part[which] for part in self))

    def scaled(self, factors: np.ndarray) -> Self:
        """Scale by one factor for x and one for y."""
        return self._replace(boxes=self.boxes * np.tile(factors, 2), landmarks=self.landmarks * factors)

    def distinct(self, most_overlap: float) -> Self:
        """Return the faces that non-maximum suppression keeps, the best score first."""
        corner_and_size = np.hstack([self.boxes[:, :2], self.boxes[:, 2:] - self.boxes[:, :2]]).astype(float)
        kept = cv2.dnn.NMSBoxes(corner_and_size, self.scores, 0.0, most_overlap)  # type: ignore[arg-type]
        return self.rows(np.array(kept, int))

    def merged(self, most_overlap: float) -> Self:
        """Suppress overlapping faces, and move the best to the score-weighted mean of their proposals."""
        faces = self.distinct(most_overlap)
        best = slice(MOST_VOTED_ON)
        votes = (pixel_iou(faces.boxes[best], self.boxes) >= VOTING_IOU) * self.scores.astype(float) ** 2
        votes /= votes.sum(1, keepdims=True)
        faces.boxes[best], faces.landmarks[best] = votes @ self.boxes, np.tensordot(votes, self.landmarks, 1)
        return faces
