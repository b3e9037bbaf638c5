"""Validation during training, on the held-out photos. Higher is better in every metric."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from ...data.photos.images import CorruptImage, read_image_file
from ...runtime.errors import Stopped
from ...runtime.job import Job
from ...runtime.outages import Patience
from ..boxes.overlap import pixel_iou
from ..detector import Detector
from ..faces import Faces
from ..labels import LabelledPhoto
from ..metrics.average_precision import MATCH_IOU, Scored, precision_and_recall
from ..metrics.landmark_error import LandmarkError, landmark_error
from ..networks.landmark_cnn import LandmarkCnn
from ..stream import read_photo, varying_shapes
from ..torch_backend import TorchProposer, find_landmarks
from ..weights import Network
from .crops import has_landmarks

PHOTOS_BETWEEN_STOPS = 32
LOW_SCORE = 0.05  # a higher threshold would cut off recall
MIN_HEIGHTS = {"ap": 10, "ap_large": 40}  # in the photo's pixels: near WIDER FACE's hard and medium sets


def score(network: Network, photos: list[LabelledPhoto], job: Job, patience: Patience) -> dict[str, float]:
    """Score a network on held-out photos. Every rank must call it, and scores its own share."""
    with varying_shapes():
        own = list(_detect_each(network, photos[job.rank :: job.world_size], job, patience))
    results = [result for part in job.gather(own) for result in part]
    if not results:
        return {}
    scores = {}
    for name, height in {} if isinstance(network, LandmarkCnn) else MIN_HEIGHTS.items():
        scored = [Scored(*faces[:2], photo.boxes, photo.counted(height)) for photo, faces in results]
        scores[name] = precision_and_recall(scored).average_precision
    if (error := error_on(results, has_landmarks)) and error.mean_by_box is not None:
        scores["landmarks"] = 1 - error.mean_by_box
    return scores


def error_on(
    results: Iterable[tuple[LabelledPhoto, Faces]], counted: Callable[[LabelledPhoto], np.ndarray]
) -> LandmarkError | None:
    parts = []
    for photo, faces in results:
        rows = counted(photo)
        parts.append((_found_landmarks(photo, faces)[rows], photo.landmarks[rows], photo.boxes[rows]))
    return landmark_error(*map(np.concatenate, zip(*parts, strict=True)))


def _found_landmarks(photo: LabelledPhoto, faces: Faces) -> np.ndarray:
    """Return, for each labelled face, the landmarks of the best-scored box that hits it, or NaN."""
    found = np.full_like(photo.landmarks, np.nan)
    if len(faces.boxes):
        hits = pixel_iou(photo.boxes, faces.boxes) >= MATCH_IOU
        found[hits.any(1)] = faces.landmarks[hits.argmax(1)[hits.any(1)]]
    return found


def _detect_each(
    network: Network, photos: list[LabelledPhoto], job: Job, patience: Patience
) -> Iterator[tuple[LabelledPhoto, Faces]]:
    for number, photo in enumerate(photos, 1):
        if number % PHOTOS_BETWEEN_STOPS == 0 and job.should_stop():
            raise Stopped("Stopped in validation.")
        file = partial(read_image_file, photo.path, was_there=True)
        if isinstance(pixels := patience.retry_on_outage(partial(read_photo, file)), CorruptImage):
            continue  # the same photos are left out each time, so the scores still compare
        if not isinstance(network, LandmarkCnn):
            yield photo, Detector(TorchProposer(network, job.device), min_score=LOW_SCORE).detect([pixels])[0]
        elif len(boxes := photo.boxes[has_landmarks(photo)]):
            yield (
                photo,
                Faces(boxes, np.ones(len(boxes)), find_landmarks(network.to(job.device), pixels, boxes)),
            )
