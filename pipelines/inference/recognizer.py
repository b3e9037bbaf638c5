"""Photos to faces and embeddings, and two photos to a decision: what a program needs of a trained model."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from os import PathLike
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from ..data.photos.given import Photo, is_one_photo, named_pixels
from ..detect.choice import DEFAULT, DetectorChoice
from ..detect.opening import open_detector
from ..models.files.thresholds import ALIGNED, USUAL_FAR, rate_in_words
from ..models.preprocessing import Numbers
from ..runtime.errors import InputError
from ..runtime.hub import local_model
from ..runtime.job import Job
from .cropping import Portrait, Skip
from .face_pipeline import Face, FacePipeline
from .main_face import MainFace
from .opening import open_embedder, same_on_all_ranks
from .options import ModelChoice

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)


class NoFace(InputError):
    """A photo shows no face that can be aligned."""


class PoorFace(NoFace):
    """A photo's face is too blurred, small, dark, compressed or doubtful for a verdict."""


class Subject(NamedTuple):
    """A photo's main face, rated."""

    name: str
    face: Face
    detected: MainFace


class Recognizer:
    """Finds, embeds and compares the faces in photos.

    A photo is a path, an image file's bytes or file object, a PIL image, or an RGB uint8 array.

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
        path = local_model(model)
        embedder = open_embedder(path, device, mean=mean, std=std, bgr=bgr, precision=precision)
        choice = detector if isinstance(detector, DetectorChoice) else DetectorChoice(detector or DEFAULT)
        if precision != "float32":
            choice = replace(choice, precision=precision)
        finder = None if aligned else open_detector(choice, device, landmarks=True)
        self._pipeline = FacePipeline(path, embedder, finder, ALIGNED if aligned else choice.name, flip)

    @property
    def preprocessing(self) -> str:
        """What the model is given, in words."""
        return str(self._pipeline.embedder.preprocessing)

    def faces(self, photo: Photo) -> list[Face]:
        """Every face of a photo, the largest and most central first. The list is empty if it has none."""
        if not is_one_photo(photo):
            raise InputError("faces: takes one photo. For a list, call faces_in_each.")
        return self.faces_in_each([photo])[0]

    def faces_in_each(self, photos: Sequence[Photo]) -> list[list[Face]]:
        """As `faces` for each photo, with their crops embedded in batches."""
        found = [(name, self._pipeline.portraits(pixels, name)) for name, pixels in named_pixels(photos)]
        return self._pipeline.faces(found)

    def embed(
        self, photos: Photo | Sequence[Photo], *, missing: Literal["raise", "nan"] = "raise"
    ) -> np.ndarray:
        """The unit embedding of a photo's largest and most central face; for a list, a row each.

        With `missing="nan"`, a photo without a face gets a row of NaN, and does not fail the others.
        """
        if missing not in ("raise", "nan"):
            raise InputError(f'missing: {missing!r} will not do. Give "raise" or "nan".')
        rows = self._main_rows(photos, missing == "nan")[0]
        return rows[0] if is_one_photo(photos) else rows

    def embed_with_faces(self, photos: Photo | Sequence[Photo]) -> tuple[np.ndarray, list[MainFace]]:
        """A row for each photo, and the face that it is of. Aligned crops give no faces."""
        return self._main_rows(photos, False)

    def compare(self, first: Photo, second: Photo) -> float:
        """The cosine of two photos' main faces."""
        return float(np.dot(*self.embed([first, second])))

    def same_person(self, first: Photo, second: Photo, far: float | None = None) -> bool:
        """Whether their cosine is above `threshold(far)`. A face too poor to tell raises `PoorFace`."""
        threshold, pair = self.threshold(far), subjects(self._pipeline, named_pixels([first, second]))
        if causes := poor_among(pair):
            raise PoorFace(f"{'; '.join(causes)}. Give a better photo.")
        return threshold < float(pair[0].face.embedding @ pair[1].face.embedding)

    def threshold(self, far: float | None = None) -> float:
        """The stored cosine for a false-accept rate of at most `far`. Without one it raises `NoThreshold`."""
        point = self._pipeline.operating_point(far)
        if far is None and point.far > USUAL_FAR:
            _warn_of_loose_default(str(self._pipeline.model), point.far)
        return point.cosine

    def _main_rows(
        self, photos: Photo | Sequence[Photo], allow_none: bool
    ) -> tuple[np.ndarray, list[MainFace]]:
        pipeline, names, faces, found = self._pipeline, list[str](), list[MainFace](), list[bool]()

        def crops() -> Iterator[np.ndarray]:
            for name, pixels in named_pixels(photos):
                main = pipeline.portraits(pixels, name, only_main=True)
                found.append(not isinstance(main, Skip))
                if not isinstance(main, Skip):
                    names.append(name)
                    faces.extend([main[0].face] if pipeline.detector else [])
                    yield main[0].crop
                elif not allow_none:
                    raise NoFace(f"{name}: {main}.")

        embeddings = pipeline.embed(crops(), names)
        rows = np.full((len(found), pipeline.embedder.dim), np.nan, np.float32)
        rows[np.array(found, bool)] = embeddings
        return rows, faces


def subjects(pipeline: FacePipeline, photos: Iterable[tuple[str, np.ndarray]]) -> list[Subject]:
    """Return the main face of each named photo, or raise `NoFace`."""
    found = list[tuple[str, list[Portrait]]]()
    for name, pixels in photos:
        if isinstance(main := pipeline.portraits(pixels, name, only_main=True), Skip):
            raise NoFace(f"{name}: {main}.")
        found.append((name, main))
    rated = zip(found, pipeline.faces(found), strict=True)
    return [Subject(name, face, portrait.face) for (name, (portrait,)), (face,) in rated]


def poor_among(found: Iterable[Subject]) -> list[str]:
    """Name each face that is too poor for a verdict, with the cause."""
    return [f"{name}: {face.poor}" for name, face, _ in found if face.poor]


def pipeline_of(recognizer: Recognizer) -> FacePipeline:
    """Return a recogniser's parts. They are no attribute, so that they stay out of the public surface."""
    return recognizer._pipeline


def open_pipeline(model: ModelChoice, job: Job) -> FacePipeline:
    """Open a command's model and detector on every rank."""
    recognizer = Recognizer(
        same_on_all_ranks(model.path, job), aligned=not model.detector, flip=model.flip,
        detector=model.detector, device=job.device, precision=model.precision, **vars(model.overrides),
    )  # fmt: skip
    return pipeline_of(recognizer)


@cache
def _warn_of_loose_default(model: str, far: float) -> None:
    """Say once what a plain True or False cannot."""
    log.warning("%s: decides at FAR %g by default, so it accepts %s.", model, far, rate_in_words(far))
