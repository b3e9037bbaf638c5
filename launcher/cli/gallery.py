"""The commands of a gallery: `svface enroll` and `svface identify`."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Iterator, Mapping
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...pipelines.runtime.errors import InputError
from ...pipelines.runtime.settings import expand_user
from ..entry_points import plain
from .model_options import RecognizerFlags, far_option
from .options import (
    AsJson,
    AsJsonLines,
    Images,
    Model,
    PersonDepth,
)
from .output import listed, say, show, stdout_kept_clean

if TYPE_CHECKING:
    from ...pipelines.inference.gallery.enroll import Enrolled
    from ...pipelines.inference.gallery.open_gallery import OpenGallery

log = logging.getLogger(__name__)


def enroll(
    model: Model,
    people: Annotated[
        Path | None, typer.Argument(help="One folder per person, a data set, or a list of paths and people.")
    ] = None,
    gallery: Annotated[Path | None, typer.Argument(help="A gallery, or a new folder for one.")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="These people lose the faces that they had in the gallery.")
    ] = False,
    remove: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Remove a person: svface enroll GALLERY --remove NAME. Repeatable."
        ),
    ] = None,
    images: Images = None,
    person_depth: PersonDepth = 1,
    *,
    flags: RecognizerFlags,
    as_json: AsJson = False,
) -> None:
    """Add people to a gallery, replace their faces, or remove them for good."""
    with stdout_kept_clean():
        from ...pipelines.data.labelled import open_labelled
        from ...pipelines.inference.gallery.enroll import enroll, unenroll

        if remove:
            if gallery or replace:
                raise InputError(
                    "--remove: enrolls nobody. Run it by itself: svface enroll GALLERY --remove NAME"
                )
            done = unenroll(expand_user(people or model), remove)
        elif people and gallery:
            opened = _open(gallery, model, flags)
            done = enroll(opened, open_labelled(people, images, person_depth), replace=replace)
        else:
            raise InputError("Give MODEL PEOPLE GALLERY to enroll, or GALLERY --remove NAME to remove.")
    show(plain(done), as_json, *enrolment_lines(done), kept=True)


def enrolment_lines(done: Enrolled) -> Iterator[str]:
    changes = {"Added": done.added, "Replaced": done.replaced, "Removed": done.removed}
    yield from (f"{verb} {_people(len(names))}" for verb, names in changes.items() if names)
    yield f"{done.gallery} has {done.faces:,} face{'s' * (done.faces != 1)} of {_people(done.people)}"
    yield from listed("Skipped", done.skipped) if done.skipped else ()
    yield from (
        listed("People for whom no photo gave a face", done.without_a_face) if done.without_a_face else ()
    )


def identify(
    model: Model,
    gallery: Annotated[Path, typer.Argument(help="A gallery that `svface enroll` made.")],
    photos: Annotated[Path, typer.Argument(help="A photo, a folder of them at any depth, or a data set.")],
    far: Annotated[
        float | None, far_option("The share of strangers who may get a name. By default 0.01.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(help="Name the faces whose cosine is above this.")
    ] = None,
    draw: Annotated[Path | None, typer.Option(help="A new folder for copies with the names drawn.")] = None,
    *,
    flags: RecognizerFlags,
    as_json: AsJsonLines = False,
) -> None:
    """Name every face in photos, or say that it is unknown."""
    from ...pipelines.inference.face_pipeline import NoThreshold
    from ...pipelines.inference.gallery.identify import identify

    opened, chosen = _open(gallery, model, flags), None
    opened.populated()
    try:
        chosen = opened.threshold(far, threshold)
    except NoThreshold as error:
        if far:
            raise
        log.warning("%s Until then nobody is named.", error)
    else:
        rate = f", for a false-accept rate of {chosen.far:g} per search" if chosen.far else ""
        log.info("The threshold is %.4f%s, %s.", chosen.cosine, rate, chosen.origin)
    used = {"threshold": chosen.cosine if chosen else None, "far": chosen.far if chosen else None}
    for photo in identify(opened, photos, chosen, draw, show_progress=not sys.stdout.isatty()):
        if "error" in photo:
            log.warning("%s: %s", photos / photo["path"], photo["error"])
        if as_json:
            say(json.dumps(photo | used))
        elif "error" not in photo:
            faces = "; ".join(
                _described(face, bool(chosen)) for face in sorted(photo["faces"], key=itemgetter("box"))
            )
            say(f"{photo['path']}: {faces or 'no face: ' + photo['no_face']}")


def _open(gallery: Path, model: Path, flags: RecognizerFlags) -> OpenGallery:
    from ...pipelines.inference.gallery.open_gallery import OpenGallery
    from ...pipelines.inference.recognizer import pipeline_of

    return OpenGallery(expand_user(gallery), pipeline_of(flags.open_recognizer(model)))


def _described(face: Mapping[str, Any], has_threshold: bool) -> str:
    name = face["person"] or ("unknown" if has_threshold else f"undecided, nearest to {face['nearest']}")
    return f"{name} ({face['score']:.3f}) at ({face['box'][0]:.0f}, {face['box'][1]:.0f})"


def _people(count: int) -> str:
    return "1 person" if count == 1 else f"{count:,} people"
