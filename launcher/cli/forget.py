"""`svface forget`: erasing a person."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from ...pipelines.runtime.errors import InputError
from ...pipelines.runtime.files import expand_user
from ..entry_points import plain
from .model_options import RecognizerFlags
from .options import MODEL_HELP, downloaded
from .output import Printout, listed


def forget(
    name: Annotated[str, typer.Argument(help="The person's name, as sets and galleries have it.")],
    places: Annotated[
        list[Path],
        typer.Argument(metavar="PLACE...", help="Sets, galleries, runs, or folders that hold them."),
    ],
    yes: Annotated[bool, typer.Option("--yes", help="Erase for good. Without it, nothing changes.")] = False,
    face: Annotated[
        list[Path] | None,
        typer.Option(metavar="PHOTO", help="Also search by this photo of them. Repeatable."),
    ] = None,
    model: Annotated[Path | None, typer.Option(help=f"For --face. {MODEL_HELP}", callback=downloaded)] = None,
    threshold: Annotated[
        float | None,
        typer.Option(min=-1, max=1, help="For --face: show the faces whose cosine is above this."),
    ] = None,
    pictures: Annotated[
        Path | None, typer.Option("--show", metavar="FILE.html", help="Write a page of the faces to confirm.")
    ] = None,
    also: Annotated[
        list[str] | None,
        typer.Option(metavar="[PLACE:]NAME", help="Confirm another name as theirs. Repeatable."),
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="[PLACE:]IMAGE", help="Confirm one image as theirs. Repeatable."),
    ] = None,
    *,
    flags: RecognizerFlags,
) -> Printout:
    """List where a person is in sets, galleries and caches. With --yes, erase them there."""
    from ...pipelines.prepare.forget.run import ForgetOptions, forget

    options = ForgetOptions(
        name, list(map(expand_user, places)), also or (), image or (), yes, face or (),
        flags.model(model) if model else None, threshold, pictures and expand_user(pictures),
    )  # fmt: skip
    done = plain(forget(options))
    failures = done["failures"]
    text = "\n  ".join(["They may still be in these places. Mend each, and run this again:", *failures])
    return Printout(done, *_lines(name, done), failure=InputError(text) if failures else None)


def _lines(name: str, done: Mapping[str, Any]) -> Iterator[str]:
    if not done["places"]:
        yield f"No set or gallery of svface's there has {name!r}. {done['hint']}".strip()
    for place in done["places"]:
        images = [f"{count:,} image(s) labelled {label!r}" for label, count in place["labels"].items()]
        yield f"{place['path']} ({place['kind']}): {', '.join(images + place['traces'])}"
    to_confirm = [
        f"{each['flag']} {shlex.quote(each['value'])}  {each['why']}" for each in done["to_confirm"]
    ]
    for title, entries in (
        ("Caches and unfinished work, to delete whole", done["caches"]),
        (
            "Perhaps them too, and not erased until you add the flag (--show FILE.html has pictures)",
            to_confirm,
        ),
        ("What svface cannot erase", done["cannot_erase"]),
    ):
        yield from listed(title, entries) if entries else ()
    if not done["erased"]:
        yield "Nothing was changed." + " Add --yes to erase them for good." * bool(done["places"])
    elif not done["failures"]:
        yield f"Erased {done['images']:,} image(s). Trained models and backups stay as they are."
