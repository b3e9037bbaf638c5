"""Photos to embeddings, and two photos to a score: what a program needs of a trained model."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np

from ..data.photos.given import Photo, is_one_photo, named_pixels
from ..detect.choice import DEFAULT, DetectorChoice
from ..detect.opening import open_detector
from ..models.preprocessing import Numbers
from ..runtime.errors import InputError
from .cropping import Skip, crop_photos
from .embed import open_embedder
from .main_face import MainFace

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)


class NoFace(InputError):
    """A photo shows no face that can be aligned."""


class Recognizer:
    """A photo is a path, an image file's bytes or file object, a PIL image, or an RGB uint8 array.

    Args:
        model: a run folder, or a .safetensors, .onnx or torch file.
        aligned: the photos are aligned crops already, so no detector runs.
        flip: add the embedding of the mirror image, as evaluations do.
        detector: a `DetectorChoice`, or a detector's path. By default the shipped one.
        device: by default a GPU, if there is one.
        mean, std: the model takes (x - mean) / std for x from 0 to 255; one number, or three for R, G, B.
        bgr: it takes its channels in reverse. By default these three are as the model states or shows them.
        precision: float32, float16 or bfloat16, for the model and the detector.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        aligned: bool = False,
        flip: bool = True,
        detector: DetectorChoice | str | PathLike[str] | None = None,
        device: torch.device | str | None = None,
        mean: Numbers | None = None,
        std: Numbers | None = None,
        bgr: bool | None = None,
        precision: str = "float32",
    ) -> None:
        self._embedder = open_embedder(model, device, mean=mean, std=std, bgr=bgr, precision=precision)
        choice = detector if isinstance(detector, DetectorChoice) else DetectorChoice(detector or DEFAULT)
        if precision != "float32":
            choice = replace(choice, precision=precision)
        self._detector, self._flip = None if aligned else open_detector(choice, device, landmarks=True), flip

    @property
    def preprocessing(self) -> str:
        """What the model is given, in words."""
        return str(self._embedder.preprocessing)

    def embed(self, photos: Photo | Sequence[Photo]) -> np.ndarray:
        """The unit embedding of a photo's largest and most central face; for a list, a row each."""
        rows = self.embed_with_faces(photos)[0]
        return rows[0] if is_one_photo(photos) else rows

    def compare(self, first: Photo, second: Photo) -> float:
        """The cosine of two faces. `svface eval` gives a model's threshold for each false-accept rate."""
        return float(np.dot(*self.embed([first, second])))

    def embed_with_faces(self, photos: Photo | Sequence[Photo]) -> tuple[np.ndarray, list[MainFace]]:
        """A row for each photo, and the face that it is of. Aligned crops give no faces."""
        embedder, names, faces = self._embedder, list[str](), list[MainFace]()

        def crops() -> Iterator[np.ndarray]:
            for name, pixels in named_pixels(photos):
                names.append(name)
                crop, face = self._crop(pixels, name)
                faces.extend([face] if face else [])
                yield crop

        return embedder.unit(embedder.checked(embedder.raw(crops(), flip=self._flip), names)), faces

    def _crop(self, pixels: np.ndarray, name: str) -> tuple[np.ndarray, MainFace | None]:
        if not self._detector:
            if pixels.shape[:2] not in self._embedder.usual_sizes:
                log.warning("%s: has an unusual size and was resized. It should be an aligned crop.", name)
            return pixels, None
        (found,) = crop_photos(self._detector, [pixels], self._embedder.side)
        if isinstance(found, Skip):
            raise NoFace(f"{name}: {found.reason}: {found.detail}.")
        if found.face.doubtful:
            log.warning("%s: may not be upright, and was taken as it is. Check it.", name)
        return found.crop, found.face
