"""`svface enroll --rebuild`: a gallery's faces, embedded again by another model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ...data.open_images import open_photos
from ...data.photos.image_set import ImageFiles, ImageSet
from ...runtime.errors import InputError
from ...runtime.job import Job
from ...runtime.outages import MOST_DROPPED
from ...runtime.progress import working
from ..extraction import Embeddings, examples
from ..face_pipeline import FacePipeline
from ..options import ModelChoice
from ..recognizer import open_pipeline
from .changes import Entry, existing, fitting, save, with_faces
from .enroll import Enrolled, embedded, entries_of
from .faces import IN_SET, face_id, photo_of
from .open_gallery import writer_of
from .store import Contents, Origin, changing, read_gallery

ELSEWHERE = "give the folder that has the photos now: svface enroll MODEL PEOPLE GALLERY --rebuild"


def rebuild(
    model: ModelChoice,
    path: Path | None,
    folder: Path,
    job: Job,
    *,
    root: Path | None = None,
    allow_drop: bool = False,
) -> Enrolled:
    """Embed the photos that a gallery has recorded, and also those in `path`, and replace its faces.

    A face is known by its photo's pixels, so it follows a photo that has moved and never becomes another's.
    """
    faces = job.on_main(lambda: existing(folder, read_gallery(folder)).origins())
    pipeline, causes = open_pipeline(model, job), dict[str, str]()
    if not pipeline.detector and not all(face.is_crop for face in faces):
        raise InputError(f"--aligned: {folder} has faces from photos, which need a detector. Drop it.")
    sets = list(_recorded(folder, faces, job, causes))
    if path:
        given = open_photos(path, job, root)
        sets.append(replace(given, are_crops=given.are_crops or not pipeline.detector))
    with ExitStack() as caches:
        found = [caches.enter_context(embedded(model, pipeline, images, folder, job)) for images in sets]
        return job.on_main(partial(_replace_faces, folder, pipeline, found, causes, allow_drop))


def _recorded(folder: Path, faces: Sequence[Origin], job: Job, causes: dict[str, str]) -> Iterator[ImageSet]:
    """Yield the images that the faces came from. Add to `causes` the photos whose set does not open."""
    groups = defaultdict[tuple[str, bool], list[Origin]](list)
    for face in faces:
        if face.photo:
            groups[face.photo.partition(IN_SET)[0] if IN_SET in face.photo else "", face.is_crop].append(face)
    for (records, are_crops), group in groups.items():
        photos = {face.photo for face in group}
        if not records:
            files = ImageFiles(Path("/"), sorted(photos))
            yield ImageSet(folder, files, range(len(photos)), are_crops=are_crops).unchecked()
            continue
        try:
            images = open_photos(Path(records), job, people=True)
        except InputError as error:
            causes |= dict.fromkeys(photos, f"its set does not open ({error})")
            continue
        # By their people too, since a record's key changes when others leave the set.
        names, people = {photo.partition(IN_SET)[2] for photo in photos}, {face.person for face in group}
        wanted = [at for at in range(len(images)) if images.person(at) in people or images.name(at) in names]
        if wanted:
            yield replace(images.take(np.array(wanted)), are_crops=are_crops)


def _replace_faces(
    folder: Path,
    pipeline: FacePipeline,
    found: Sequence[Embeddings],
    causes: dict[str, str],
    allow_drop: bool,
) -> Enrolled:
    by_digest = dict[str, tuple[Entry, bool]]()
    for each in found:
        skips = each.skipped() | each.poor()
        causes |= {photo_of(each.images, at): str(skip) for at, skip in skips.items()}
        each.warn(pipeline.embedder)
        by_digest |= {entry.digest.hex(): (entry, each.images.are_crops) for entry in entries_of(each)}

    sources = [source for each in found for source in each.images.sources()]
    with working("Writing the gallery"), changing(folder, sources):
        before = existing(folder, read_gallery(folder))  # again, so that nobody removed meanwhile comes back
        faces, after = before.origins(), Contents.empty(pipeline.embedder.dim)
        seen = [(face.person, by_digest[face.digest][0]) for face in faces if face.digest in by_digest]
        entries, skipped = fitting(after, [entry._replace(person=person) for person, entry in seen])
        skipped += [_why_missing(face, causes) for face in faces if face.digest not in by_digest]
        after = replace(after, waiting=faces)
        for are_crops in False, True:
            some = [entry for entry in entries if by_digest[entry.digest.hex()][1] == are_crops]
            after = with_faces(after, some, writer_of(pipeline, are_crops))
        if faces and not entries:
            raise InputError(
                f"{folder}: none of its faces can be carried over ({examples(skipped)}), so it stays as it "
                f"was. Restore the photos, or {ELSEWHERE}"
            )
        lost = len(set(after.waiting).intersection(faces[: len(before.people)]))
        if lost > MOST_DROPPED * len(before.people) and not allow_drop:
            raise InputError(
                f"{folder}: {lost:,} of its {len(before.people):,} faces cannot be carried over "
                f"({examples(skipped)}), so it stays as it was. To lose their embeddings, add --allow-drop. "
                f"Otherwise restore the photos, or {ELSEWHERE}"
            )
        save(folder, after)
    left_behind = sorted(before.everybody().difference(after.names))
    return Enrolled(
        folder, len(after.names), len(after.people), skipped=skipped, not_carried_over=left_behind
    )


def _why_missing(face: Origin, causes: dict[str, str]) -> str:
    if not face.photo:
        return f"face {face_id(face)} of {face.person!r}: its photo was not recorded"
    return f"{face.photo}: {causes.get(face.photo, 'it is no longer the photo that was enrolled')}"
