"""`svface enroll`: labelled photos into a gallery."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ...data.labelled import Labelled
from ...data.named_images import NamedImage
from ...data.photos.images import decode_image
from ...runtime.errors import InputError
from ...runtime.progress import progress, working
from ..extraction import examples, extract, warn_of_doubtful, warn_of_sizes
from .changes import Entry, photo_digest, remove_people
from .open_gallery import OpenGallery

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Enrolled:
    gallery: Path
    people: int
    """In the gallery now, as `faces` is."""
    faces: int
    added: list[str] = field(default_factory=list)
    """The people who are new."""
    replaced: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Each photo that gave no face, with the cause."""
    without_a_face: list[str] = field(default_factory=list)
    """People none of whose photos gave one. The gallery has of them what it had before."""


def enroll(gallery: OpenGallery, labelled: Labelled, *, replace: bool) -> Enrolled:
    pipeline, count, digests = gallery.pipeline, len(labelled.images), dict[int, bytes]()
    detector = None if labelled.are_crops else pipeline.detector

    def read(position: int) -> bytes:
        digests[position] = photo_digest(decode_image(file := labelled.images[position].read()))
        return file

    images = (NamedImage(image.name, partial(read, at)) for at, image in enumerate(labelled.images))
    with progress("Embedding", count) as advance:
        found = extract(pipeline.embedder, images, count, detector, flip=pipeline.flip, advance=advance)
    skipped = [f"{name}: {skip}" for name, skip in found.skipped.values()]
    skipped += [f"{path}: {reason}" for path, _, reason in labelled.unaligned]
    if not found.names:
        remedy = " If they are aligned crops, add --aligned." if detector else ""
        raise InputError(f"{labelled.path}: none of its {count:,} photos gave a face ({skipped[0]}).{remedy}")
    positions = (position for position in range(count) if position not in found.skipped)
    entries = [
        Entry(labelled.people[at], digests[at], row)
        for at, row in zip(positions, found.embeddings, strict=True)
    ]
    warn_of_sizes(found.unusual, count)
    warn_of_doubtful(found.doubtful)
    if found.crowded:
        text = "%d photo(s) show several faces. Check that the largest and most central is the right one: %s"
        log.warning(text, len(found.crowded), examples(found.crowded))

    with working("Writing the gallery"):
        before, after = gallery.add(entries, replace=replace)
    given, known = {entry.person for entry in entries}, set(before.names)
    _warn_of_similar_names(given - known, known)
    listed = {*labelled.people, *(person for _, person, _ in labelled.unaligned if person)}
    return Enrolled(
        gallery.folder,
        len(after.names),
        len(after.people),
        added=sorted(given - known),
        replaced=sorted(given & known) if replace else [],
        skipped=skipped,
        without_a_face=sorted(listed - given),
    )


def unenroll(folder: Path, people: Sequence[str]) -> Enrolled:
    with working("Writing the gallery"):
        after = remove_people(folder, people)
    return Enrolled(folder, len(after.names), len(after.people), removed=sorted(set(people)))


def _warn_of_similar_names(new: set[str], known: set[str]) -> None:
    spellings = {name.casefold(): name for name in known}
    for name in sorted(new):
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            log.warning(
                "%r and %r are enrolled as two people. If they are one, remove one of them.", other, name
            )
