"""`svface enroll`: labelled photos into a gallery."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ...data.forgotten import without_forgotten
from ...data.open_images import open_photos
from ...data.photos.image_set import ImageSet
from ...data.photos.names import plain_name
from ...data.record_images import unaligned_photos
from ...runtime.errors import InputError
from ...runtime.job import Job
from ...runtime.permissions import Sources
from ...runtime.progress import working
from ..extraction import Embeddings, Extractor, Measure, embed_images, examples
from ..face_pipeline import FacePipeline
from ..opening import embedding_key
from ..options import ModelChoice
from ..passes import cache_until_done
from ..recognizer import open_pipeline
from .changes import Entry, photo_digest, remove_people
from .faces import drop_faces, photo_of
from .open_gallery import OpenGallery
from .store import DIGEST_BYTES

log = logging.getLogger(__name__)

DIGEST = Measure(f"V{DIGEST_BYTES}", photo_digest)


@dataclass(frozen=True)
class Enrolled:
    """What a change has done to a gallery."""

    gallery: Path
    people: int
    """The number of people in the gallery now."""
    faces: int
    added: list[str] = field(default_factory=list)
    """The people who are new."""
    replaced: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Each photo that gave no face, a poor one or one that does not fit its person, with the cause."""
    without_a_face: list[str] = field(default_factory=list)
    """People none of whose photos was enrolled. The gallery has of them what it had before."""
    not_carried_over: list[str] = field(default_factory=list)
    """People who have no face after a rebuild."""


def enroll(
    model: ModelChoice,
    path: Path,
    folder: Path,
    job: Job,
    *,
    root: Path | None = None,
    person_depth: int | None = None,
    replace: bool = False,
) -> Enrolled:
    """Embed people's photos across the ranks, and add them to the gallery in `folder`."""
    gallery = OpenGallery(folder, pipeline := open_pipeline(model, job))
    images = without_forgotten(open_photos(path, job, root, person_depth, people=True), folder, photo_of)
    with embedded(model, pipeline, images, folder, job) as found:
        return job.on_main(partial(_add, gallery, found, replace, [root, *images.sources()]))


@contextmanager
def embedded(
    model: ModelChoice, pipeline: FacePipeline, images: ImageSet, folder: Path, job: Job
) -> Iterator[Embeddings]:
    """Yield the images' embeddings for the gallery in `folder`. They stay cached if the caller fails."""
    detector = None if images.are_crops else pipeline.detector
    extractor = Extractor(pipeline.embedder, detector, model.flip, DIGEST, rates=True)
    key = partial(embedding_key, pipeline.embedder, model.flip, model.detector, detector)
    with cache_until_done(images, "enroll", key, gallery=folder) as cache:
        yield embed_images(extractor, images, job, cache, main_only=True)


def entries_of(found: Embeddings) -> list[Entry]:
    """Return an entry for each face that is good enough to enroll."""
    images, facts, poor = found.images, found.facts, found.poor()
    return [
        Entry(
            images.person(at) if images.people else "", facts["measured"][at].tobytes(), row,
            images.name(at), facts["contested"][at], photo_of(images, at),
        )
        for at, row in zip(found.found, found.unit(), strict=True)
        if at not in poor
    ]  # fmt: skip


def _add(gallery: OpenGallery, found: Embeddings, replace: bool, sources: Sources) -> Enrolled:
    images, unaligned = found.images, unaligned_photos(found.images)
    are_photos = bool(gallery.pipeline.detector) and not images.are_crops
    found.require_some(detected=are_photos)
    found.warn(gallery.pipeline.embedder)
    if crowded := found.names_with("crowded"):
        text = "%d photo(s) show several faces. Check that the largest and most central is the right one: %s"
        log.warning(text, len(crowded), examples(crowded))
    skipped = [f"{images.name(at)}: {skip}" for at, skip in (found.skipped() | found.poor()).items()]
    skipped += [f"{photo.path}: {photo.reason}" for photo in unaligned]
    with working("Writing the gallery"):
        before, after, given, left_out = gallery.add(
            entries_of(found), replace=replace, sources=sources, are_crops=not are_photos
        )
    skipped, known = skipped + left_out, set(before.names)
    if not given:
        raise InputError(
            f"{images.path}: none of its photos can be enrolled ({examples(skipped)}). Give clear photos "
            "of each person alone. If the gallery has the wrong faces for somebody, add --replace."
        )
    _warn_of_similar_names(given - known, known)
    listed = {*map(plain_name, images.people), *(photo.person for photo in unaligned)} - {""}
    return Enrolled(
        gallery.folder,
        len(after.names),
        len(after.people),
        added=sorted(given - known),
        replaced=sorted(given & known) if replace else [],
        skipped=skipped,
        without_a_face=sorted(listed - given),
    )


@working("Writing the gallery")
def take_out(folder: Path, people: Sequence[str], faces: Sequence[str]) -> Enrolled:
    """Remove some people, or else single faces."""
    before, after = remove_people(folder, people) if people else drop_faces(folder, faces)
    return Enrolled(
        folder, len(after.names), len(after.people), removed=sorted(before.everybody() - after.everybody())
    )


def _warn_of_similar_names(new: set[str], known: set[str]) -> None:
    spellings = {name.casefold(): name for name in known}
    for name in sorted(new):
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            log.warning(
                "%r and %r are enrolled as two people. If they are one, remove one of them.", other, name
            )
