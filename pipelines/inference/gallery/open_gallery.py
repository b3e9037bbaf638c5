"""A gallery together with the model that searches and changes it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...metrics.nearest import nearest
from ...runtime.errors import InputError
from ..face_pipeline import Face, FacePipeline, NoThreshold, require_rate
from ..space import share_space, spaces_of
from .changes import Entry, existing, save, with_faces, without
from .store import Contents, changing, read_gallery, stamp_of
from .threshold import USUAL_RATES, SearchThreshold, search_threshold

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Match:
    face: Face
    person: str | None
    """None for a stranger."""
    score: float
    """The cosine with the most similar enrolled face."""
    nearest: str
    """Whose that face is, also if the score is too low to name them."""


class OpenGallery:
    def __init__(self, folder: Path, pipeline: FacePipeline) -> None:
        self.folder, self.pipeline, self._spaces = folder, pipeline, spaces_of(pipeline.embedder)
        self._read: tuple[tuple[int, ...], Contents | None] | None = None
        self.contents()

    def contents(self) -> Contents | None:
        """Read again after any process has changed it, so that a removed person is not named again."""
        stamp = stamp_of(self.folder)
        if not self._read or self._read[0] != stamp:
            if gallery := read_gallery(self.folder):
                self._require_same_space(gallery, warn=not (self._read and self._read[1]))
            self._read = stamp, gallery
        return self._read[1]

    def populated(self) -> Contents:
        if not (gallery := existing(self.folder, self.contents())).names:
            raise InputError(f"{self.folder}: has nobody in it. Add people with `svface enroll`.")
        return gallery

    def add(self, entries: Sequence[Entry], *, replace: bool) -> tuple[Contents, Contents]:
        """The contents before and after. With `replace`, the people of `entries` lose their earlier faces."""
        with changing(self.folder):
            before = self.contents() or Contents.empty(self._spaces)
            kept = without(before, {entry.person for entry in entries}) if replace else before
            if (after := with_faces(kept, entries)) is not before:
                after = save(self.folder, after)
                self._read = stamp_of(self.folder), after
        return before, after

    def threshold(self, far: float | None, cosine: float | None) -> SearchThreshold:
        if cosine is None:
            self._require_own_model(gallery := self.populated(), far)
            return search_threshold(self.pipeline, gallery, far)
        if far is not None:
            raise InputError("--far and --threshold both set the threshold. Give one of them.")
        if not -1 <= cosine <= 1:
            raise InputError(f"--threshold: {cosine!r} is no cosine. Give a number from -1 to 1.")
        return SearchThreshold(cosine, None, "as given")

    def match(self, faces: Sequence[Face], threshold: SearchThreshold | None) -> list[Match]:
        """Without a threshold nobody is named."""
        gallery = self.populated()
        found = nearest(np.array([face.embedding for face in faces]), gallery.embeddings)[:, 0]
        scores, rows = found["score"], found["index"]
        names = [gallery.names[person] for person in gallery.people[rows]]
        return [
            Match(face, name if threshold and score > threshold.cosine else None, score, name)
            for face, score, name in zip(faces, scores.tolist(), names, strict=True)
        ]

    def _require_own_model(self, gallery: Contents, far: float | None) -> None:
        """Both the stored thresholds and the gallery's own are from scores within one model."""
        require_rate(far)
        if not share_space(self._spaces[:1], gallery.spaces[:1]):
            raise NoThreshold(
                f"No threshold is known for the faces of {self.pipeline.model} against another model's. "
                f"Measure one with `svface eval verify {self.pipeline.model} PEOPLE --gallery-model OLD "
                f"--far {(far or USUAL_RATES[0]) / len(gallery.people):.2g}`, and give it as --threshold."
            )

    def _require_same_space(self, gallery: Contents, warn: bool) -> None:
        if not share_space(self._spaces, gallery.spaces):
            raise InputError(
                f"{self.folder}: was enrolled with another model than {self.pipeline.model}, or with other "
                "preprocessing, so their embeddings cannot be compared. Use that model, or enroll the photos "
                "into a new gallery."
            )
        if warn and not share_space(self._spaces[:1], gallery.spaces[:1]):
            log.warning(
                "%s was enrolled with another model of the same embedding space, such as a teacher or the "
                "float32 file. `svface eval verify --gallery-model` measures their joint error rates.",
                self.folder,
            )
