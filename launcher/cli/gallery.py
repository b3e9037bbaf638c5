"""The commands of a gallery: `svface enroll` and `svface identify`."""

import sys
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import typer

from ...pipelines.runtime.errors import InputError
from ...pipelines.runtime.files import expand_user
from ..distributed.signals import release_stop_signals
from ..entry_points import on_ranks, plain, show_each
from .model_options import RecognizerFlags, far_option
from .options import AsJsonLines, Images, Model, Nproc, PersonDepth
from .output import Printout, listed
from .photos import PHOTOS_HELP, show_report

LISTS = {
    "skipped": "Skipped",
    "without_a_face": "People of whom no photo could be enrolled",
    "not_carried_over": "Not carried over, and unknown until their photos are back for another --rebuild",
}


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
    drop: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FACE",
            help="Remove one face, by its photo or its id: svface enroll GALLERY --drop FACE. Repeatable.",
        ),
    ] = None,
    list_faces: Annotated[
        bool, typer.Option("--list", help="List the people and their faces: svface enroll GALLERY --list.")
    ] = False,
    rebuild: Annotated[
        bool,
        typer.Option(
            "--rebuild",
            help="Move the gallery to another model: svface enroll MODEL [PEOPLE] GALLERY --rebuild.",
        ),
    ] = False,
    allow_drop: Annotated[
        bool, typer.Option("--allow-drop", help="Let a rebuild leave more than a fifth of the faces behind.")
    ] = False,
    images: Images = None,
    person_depth: PersonDepth = None,
    *,
    flags: RecognizerFlags,
    nproc: Nproc = 1,
) -> Printout:
    """Add people to a gallery, list or remove them, or move the gallery to another model."""
    actions = {
        "--remove": remove,
        "--drop": drop,
        "--list": list_faces,
        "--rebuild": rebuild,
        "--replace": replace,
    }
    asked = [flag for flag, value in actions.items() if value]
    if len(asked) > 1:
        raise InputError(f"{asked[0]} and {asked[1]} do not go together. Run them one after the other.")
    if allow_drop and not rebuild:
        raise InputError("--allow-drop: is for a rebuild. Add --rebuild, or drop it.")
    if gallery and (remove or drop or list_faces):
        raise InputError(
            f"{asked[0]}: enrolls nobody. Give the gallery alone: svface enroll GALLERY {asked[0]}"
        )
    if list_faces:
        release_stop_signals()
        return _list(expand_user(people or model))
    from ...pipelines.inference.gallery.enroll import enroll, take_out
    from ...pipelines.inference.gallery.rebuild import rebuild as rebuilt

    if remove or drop:
        release_stop_signals()
        done = plain(take_out(expand_user(people or model), remove or [], drop or []))
    elif people and rebuild:
        places = gallery and people, expand_user(gallery or people)
        work = partial(rebuilt, flags.model(model), *places, root=images, allow_drop=allow_drop)
        done = on_ranks(work, nproc)
    elif people and gallery:
        work = partial(enroll, flags.model(model), people, expand_user(gallery))
        done = on_ranks(partial(work, root=images, person_depth=person_depth, replace=replace), nproc)
    else:
        raise InputError(
            "Give MODEL PEOPLE GALLERY to enroll, MODEL GALLERY --rebuild, or GALLERY with --list, "
            "--remove NAME or --drop FACE."
        )
    return Printout(done, *enrolment_lines(done), kept=True)


def _list(folder: Path) -> Printout:
    from ...pipelines.inference.gallery.changes import existing
    from ...pipelines.inference.gallery.faces import list_faces
    from ...pipelines.inference.gallery.store import read_gallery

    contents, lines = existing(folder, read_gallery(folder)), []
    faces = sorted(map(vars, list_faces(contents)), key=itemgetter("person"))
    for person, own in groupby(faces, itemgetter("person")):
        lines.append(person)
        for face in own:
            waits = " (not carried over)" * face["waiting"]
            lines.append(f"  {face['id']}  {face['photo'] or 'its photo was not recorded'}{waits}")
    done = {"gallery": str(folder), "people": len(contents.names), "faces": len(contents.people)}
    return Printout(done | {"listed": faces}, *lines, _size(done))


def _size(done: Mapping[str, Any]) -> str:
    faces = f"{done['faces']:,} face{'s' * (done['faces'] != 1)}"
    return f"{done['gallery']} has {faces} of {_people(done['people'])}"


def enrolment_lines(done: Mapping[str, Any]) -> Iterator[str]:
    yield from (
        f"{verb.title()} {_people(len(done[verb]))}"
        for verb in ("added", "replaced", "removed")
        if done[verb]
    )
    yield _size(done)
    for key, title in LISTS.items():
        yield from listed(title, done[key]) if done[key] else ()


def identify(
    model: Model,
    gallery: Annotated[Path, typer.Argument(help="A gallery that `svface enroll` made.")],
    photos: Annotated[Path, typer.Argument(help=PHOTOS_HELP)],
    far: Annotated[
        float | None, far_option("The share of strangers who may get a name. By default 0.01.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(help="Name the faces whose cosine is above this.")
    ] = None,
    draw: Annotated[Path | None, typer.Option(help="A new folder for copies with the names drawn.")] = None,
    images: Images = None,
    *,
    flags: RecognizerFlags,
    nproc: Nproc = 1,
    as_json: AsJsonLines = False,
) -> None:
    """Name every face in photos, or say that it is unknown."""
    from ...pipelines.inference.gallery.identify import identify

    reports = partial(
        identify, flags.model(model), expand_user(gallery), photos,
        root=images, far=far, cosine=threshold, draw=draw, show_progress=not sys.stdout.isatty(),
    )  # fmt: skip
    show = partial(show_report, photos, None if as_json else _names_of_faces)
    on_ranks(partial(show_each, show, reports), nproc)


def _names_of_faces(report: Mapping[str, Any]) -> str:
    faces = sorted(report["faces"], key=itemgetter("box"))
    described = "; ".join(_described(face, report["threshold"] is not None) for face in faces)
    return described or f"no face: {report['no_face']}"


def _described(face: Mapping[str, Any], has_threshold: bool) -> str:
    place = f"at ({face['box'][0]:.0f}, {face['box'][1]:.0f})"
    if face["undecided"]:
        return f"undecided {place}: {face['undecided']}"
    name = face["person"] or ("unknown" if has_threshold else f"undecided, nearest to {face['nearest']}")
    return f"{name} ({face['score']:.3f}) {place}"


def _people(count: int) -> str:
    return "1 person" if count == 1 else f"{count:,} people"
