"""A gallery together with the model that searches and changes it."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...metrics.nearest import nearest
from ...models.files.thresholds import ALIGNED, detectors_differ
from ...runtime.errors import InputError
from ...runtime.permissions import Sources
from ..face_pipeline import Face, FacePipeline, NoThreshold, require_rate
from ..space import share_space, spaces_of
from .changes import Entry, existing, fitting, save, unerased, unshared, with_faces, without
from .store import Contents, Writer, changing, read_gallery, stamp_of
from .threshold import USUAL_RATES, SearchThreshold, search_threshold, stranger_cosine

log = logging.getLogger(__name__)

FEW_NEIGHBOURS = 1024  # of all queries together: they cost less to sort than a second search
REENROLL = "Or embed all faces in one way: svface enroll MODEL GALLERY --rebuild"


@dataclass(frozen=True)
class Match:
    face: Face
    person: str | None
    """None for a stranger, and for a face that is too poor to tell: see `face.poor`."""
    score: float
    """The cosine with the most similar enrolled face."""
    nearest: str
    """Whose that face is, also if the score is too low to name them."""


class Candidate(NamedTuple):
    person: str
    score: float
    """The cosine with the most similar of their faces."""


class Change(NamedTuple):
    before: Contents
    after: Contents
    people: set[str]
    """Those of whom a face was accepted."""
    left_out: list[str]
    """Each photo that was erased, does not fit its person or is another's too, with the cause."""


def writer_of(pipeline: FacePipeline, are_crops: bool, spaces: np.ndarray | None = None) -> Writer:
    """Return how a pipeline embeds. `spaces` saves computing its model's signature again."""
    detector = ALIGNED if are_crops else pipeline.detector_name
    return Writer(spaces_of(pipeline.embedder) if spaces is None else spaces, pipeline.flip, detector)


class OpenGallery:
    def __init__(self, folder: Path, pipeline: FacePipeline) -> None:
        self.folder, self.pipeline, self._spaces = folder, pipeline, spaces_of(pipeline.embedder)
        self._read: tuple[tuple[int, ...], Contents | None] | None = None
        self.contents()

    def contents(self) -> Contents | None:
        """Return the contents, read again after any change so that a removed person is not named again."""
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

    def add(
        self, entries: Sequence[Entry], *, replace: bool, sources: Sources = (), are_crops: bool = False
    ) -> Change:
        """Add the entries that fit their people. With `replace`, those people lose their other faces.

        `sources` are the photos' files or folders. `are_crops` says that no detector ran on them.
        """
        writer = writer_of(self.pipeline, are_crops, self._spaces)
        with changing(self.folder, sources):
            empty = Contents.empty(self.pipeline.embedder.dim)
            if not (before := self.contents() or empty).names:  # it may have had another dimension
                before = dataclasses.replace(empty, waiting=before.waiting)
            entries, erased = unerased(self.folder, entries)  # under the lock: `forget` may just have run
            entries, misfiled = fitting(empty if replace else before, entries)
            others = without(before, {entry.person for entry in entries}) if replace else before
            entries, shared = unshared(others, entries)
            people = {entry.person for entry in entries}
            kept = without(before, people) if replace else before
            if (after := with_faces(kept, entries, writer)) is not before:
                after = save(self.folder, after)
                self._read = stamp_of(self.folder), after
        if difference := self._difference(after):
            text = "%s: also has faces that were embedded %s, so `identify` will need --threshold. %s"
            log.warning(text, self.folder, difference, REENROLL)
        return Change(before, after, people, erased + misfiled + shared)

    def threshold(self, far: float | None, cosine: float | None) -> SearchThreshold:
        scores = (gallery := self.populated()).impostor_scores
        self.pipeline.require_no_collapse(float(np.median(scores)) if len(scores) else 1.0)
        if cause := self.pipeline.embedder.wrong_guess(stranger_cosine(gallery)):
            raise NoThreshold(f"{self.pipeline.model}: {cause} With others, rebuild the gallery.")
        if cosine is None:
            self._require_own_model(gallery, far)
            return search_threshold(self.pipeline, gallery, far)
        if far is not None:
            raise InputError("--far and --threshold both set the threshold. Give one of them.")
        if not -1 <= cosine <= 1:
            raise InputError(f"--threshold: {cosine!r} is no cosine. Give a number from -1 to 1.")
        return SearchThreshold(cosine, None, "as given")

    def match(self, faces: Sequence[Face], threshold: SearchThreshold | None) -> list[Match]:
        """Return each face's nearest enrolled person. A name needs a threshold and a good face."""
        found = self.nearest_people(np.array([face.embedding for face in faces]), 1)
        return [
            Match(
                face, name if threshold and not face.poor and score > threshold.cosine else None, score, name
            )
            for face, ((name, score),) in zip(faces, found, strict=True)
        ]

    def nearest_people(self, queries: np.ndarray, count: int) -> list[list[Candidate]]:
        """Return the `count` people who are most similar to each unit row, the best first."""
        gallery, found = self.populated(), dict[int, list[Candidate]]()
        left, keep = list(range(len(queries))), count
        while left:  # a query whose nearest faces are of too few people is asked again, for more faces
            keep = 1 if count == 1 else min(max(4 * keep, FEW_NEIGHBOURS // len(left)), len(gallery.people))
            faces = nearest(queries[left], gallery.embeddings, keep=keep)
            for at, people, scores in zip(left, gallery.people[faces["index"]], faces["score"], strict=True):
                best = dict[int, float]()
                for person, score in zip(people.tolist(), scores.tolist(), strict=True):
                    best.setdefault(person, score)
                found[at] = [Candidate(gallery.names[person], best[person]) for person in list(best)[:count]]
            left = [at for at in left if len(found[at]) < count and keep < len(gallery.people)]
        return list(found.values())

    def _require_own_model(self, gallery: Contents, far: float | None) -> None:
        """Refuse a measured threshold, which is from scores within one way of embedding."""
        require_rate(far)
        if self._has_other_model(gallery):
            raise NoThreshold(
                f"No threshold is known for the faces of {self.pipeline.model} against another model's. "
                f"Measure one with `svface eval verify {self.pipeline.model} PEOPLE --gallery-model OLD "
                f"--far {(far or USUAL_RATES[0]) / len(gallery.people):.2g}`, and give it as --threshold. "
                + REENROLL
            )
        if difference := self._difference(gallery):
            raise NoThreshold(
                f"{self.folder}: has faces that were embedded {difference}, and no threshold is known across "
                f"that difference. Search in the same way, or give --threshold. {REENROLL}"
            )

    def _has_other_model(self, gallery: Contents) -> bool:
        return not all(share_space(self._spaces[:1], writer.spaces[:1]) for writer in gallery.writers)

    def _difference(self, gallery: Contents) -> str:
        """Return how some of the faces were embedded otherwise than this pipeline does it, or ""."""
        if self._has_other_model(gallery):
            return "by another model"
        for writer in gallery.writers:
            if writer.flip not in (None, self.pipeline.flip):
                return "without --no-flip" if writer.flip else "with --no-flip"
            if detectors_differ(writer.detector, self.pipeline.detector_name):
                return f"with the detector {writer.detector}"
        return ""

    def _require_same_space(self, gallery: Contents, warn: bool) -> None:
        if not all(share_space(self._spaces, writer.spaces) for writer in gallery.writers):
            raise InputError(
                f"{self.folder}: was enrolled with another model than {self.pipeline.model}, or with other "
                "preprocessing, so their embeddings cannot be compared. Use that model, or move the gallery "
                "to this one: svface enroll MODEL GALLERY --rebuild"
            )
        if warn and self._has_other_model(gallery):
            log.warning(
                "%s was enrolled with another model of the same embedding space, such as a teacher or the "
                "float32 file. `svface eval verify --gallery-model` measures their joint error rates.",
                self.folder,
            )
