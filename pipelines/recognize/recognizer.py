"""Photos to embeddings, and two photos to a score: what a program needs of a trained model."""

import logging
from collections.abc import Iterator, Sequence
from os import PathLike
from typing import cast

import numpy as np
import torch

from ..align.cropping import Skip, crop_at, subject_landmarks
from ..data.images import BrokenImage, decode_image, read_image_file
from ..detect.choice import DetectorChoice
from ..detect.opening import open_detector
from ..runtime.errors import InputError
from ..runtime.settings import at_home
from ..runtime.threads import batched
from .embed import checked, open_embedder, usual_sizes

log = logging.getLogger(__name__)

Photo = str | PathLike[str] | bytes | np.ndarray


class NoFace(InputError):
    """A photo shows no face that can be aligned."""


class Recognizer:
    """A photo is a path, the bytes of an image file, or an RGB array of height x width x 3 bytes.

    Args:
        model: a run folder, or a .safetensors, .pt or .onnx file.
        aligned: the photos are aligned crops already, so no detector runs.
        flip: add the embedding of the mirror image, as evaluations do.
        detector: by default the shipped one.
        device: by default a GPU, if there is one.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        aligned: bool = False,
        flip: bool = True,
        detector: DetectorChoice | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self._embedder, self._flip = open_embedder(at_home(model), device), flip
        self._detector = None if aligned else open_detector(detector, device, landmarks=True)

    def embed(self, photos: Photo | Sequence[Photo]) -> np.ndarray:
        """The unit embedding of a photo's largest and most central face; for a list, a row each."""
        if isinstance(photos, list | tuple | Iterator) or getattr(photos, "ndim", 0) == 4:
            return self._embed_each(cast(Sequence[Photo], photos))
        return self._embed_each([cast(Photo, photos)])[0]

    def compare(self, first: Photo, second: Photo) -> float:
        """The cosine of two faces. `svface eval` gives a model's threshold for each false-accept rate."""
        return float(np.dot(*self.embed([first, second])))

    def _embed_each(self, photos: Sequence[Photo]) -> np.ndarray:
        rows = [np.empty((0, self._embedder.dim), np.float32)]
        for batch in batched(enumerate(photos), self._embedder.batch):
            names = [str(p) if isinstance(p, str | PathLike) else f"photo {at}" for at, p in batch]
            crops = [self._crop(photo, name) for (_, photo), name in zip(batch, names, strict=True)]
            rows.append(checked(self._embedder(crops, flip=self._flip), names))
        return np.concatenate(rows)

    def _crop(self, photo: Photo, name: str) -> np.ndarray:
        pixels = _pixels(photo, name)
        if not self._detector:
            if pixels.shape[:2] not in usual_sizes(self._embedder):
                log.warning("%s: has an unusual size and was resized. It should be an aligned crop.", name)
            return pixels
        (faces,) = self._detector.detect([pixels])
        if not len(faces.scores):
            raise NoFace(f"{name}: no face reaches the score {self._detector.min_score:g}.")
        crop = crop_at(
            pixels, subject_landmarks(self._detector, pixels, faces), self._embedder.side, min_face=0
        )
        if isinstance(crop, Skip):
            raise NoFace(f"{name}: {crop.detail}.")
        return crop


def _pixels(photo: Photo, name: str) -> np.ndarray:
    if isinstance(photo, np.ndarray):
        if photo.dtype != np.uint8 or photo.ndim != 3 or photo.shape[2] != 3 or not photo.size:
            raise InputError(
                f"{name}: is {photo.dtype} of shape {photo.shape}. Give height x width x 3 uint8."
            )
        return np.ascontiguousarray(photo)
    if not isinstance(photo, str | PathLike | bytes):
        raise InputError(f"{name}: is a {type(photo).__name__}. Give a path, a file's bytes or an RGB array.")
    try:
        return decode_image(photo if isinstance(photo, bytes) else read_image_file(at_home(photo)))
    except BrokenImage as error:
        raise InputError(f"{name}: {error}.") from error
