"""The commands that take raw photos: `svface detect` and `svface align`."""

import json
import logging
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ...pipelines.prepare.align.options import MIN_FACE, AlignOptions
from ...pipelines.runtime.files import expand_user
from ...pipelines.runtime.outages import OUTAGE_SECONDS
from ..distributed.launch import may_have_gpu
from ..entry_points import on_ranks, show_each
from .early_errors import refuse_missing
from .model_options import DetectorFlags, Precision
from .options import AsJsonLines, Images, Nproc, PersonDepth
from .output import Printout, say

log = logging.getLogger(__name__)

PHOTOS_HELP = "A photo, a folder of them at any depth, a list, or a data set."


def detect(
    images: Annotated[Path, typer.Argument(help=PHOTOS_HELP)],
    draw: Annotated[Path | None, typer.Option(help="A new folder for copies with the faces marked.")] = None,
    root: Images = None,
    *,
    flags: DetectorFlags,
    nproc: Nproc = 1,
    as_json: AsJsonLines = False,
    precision: Precision = "float32",
) -> None:
    """Find faces, each with a box, a score and five landmarks."""
    from ...pipelines.inference.find import find_faces

    reports = partial(
        find_faces, images, flags.choice(precision), draw, root, show_progress=not sys.stdout.isatty()
    )
    show = partial(show_report, images, None if as_json else _count_of_faces)
    on_ranks(partial(show_each, show, reports), nproc)


def show_report(
    photos: Path, in_words: Callable[[Mapping[str, Any]], str] | None, report: Mapping[str, Any]
) -> None:
    """Print a photo's line `in_words`, or else as JSON."""
    if "error" in report:
        log.warning("%s: %s", photos / report["path"], report["error"])
    if not in_words:
        say(json.dumps(report))
    elif "error" not in report:
        say(f"{report['path']}: {in_words(report)}")


def _count_of_faces(report: Mapping[str, Any]) -> str:
    return f"{len(report['faces'])} face{'s' * (len(report['faces']) != 1)}"


def align(
    context: typer.Context,
    photos: Annotated[
        Path, typer.Argument(help="One folder per identity, a list of paths and identities, or RecordIO.")
    ],
    out: Annotated[Path, typer.Argument(help="A new folder for the data set, or one to resume or update.")],
    images: Images = None,
    landmarks: Annotated[
        Path | None, typer.Option(help="A list of `path x1 y1 .. x5 y5` to use instead of a detector.")
    ] = None,
    side: Annotated[int, typer.Option(help="The crops' side: 112 or 120.")] = 112,
    min_face: Annotated[int, typer.Option(min=0, help="Skip faces that span fewer pixels.")] = MIN_FACE,
    *,
    flags: DetectorFlags,
    nproc: Nproc = 1,
    precision: Precision = "float32",
    person_depth: PersonDepth = None,
    outage_seconds: Annotated[
        float, typer.Option(min=0, help="How long to wait for storage that has gone away.")
    ] = OUTAGE_SECONDS,
    skip_missing: Annotated[
        bool, typer.Option("--skip-missing", help="Skip photos that were removed since they were listed.")
    ] = False,
    update: Annotated[
        bool, typer.Option("--update", help="Align only new and changed photos, and drop what is gone.")
    ] = False,
    allow_drop: Annotated[
        bool, typer.Option("--allow-drop", help="Let an update drop more than a fifth of the set.")
    ] = False,
) -> Printout:
    """Turn photos into a data set of aligned crops, which `train` and `pack` read."""
    options = align_options(context.params)
    inputs = options.photos, options.images, options.landmarks
    refuse_missing(inputs, options.out)
    from ...pipelines.prepare.align.run import align

    result = on_ranks(partial(align, options), nproc, needs_torch=may_have_gpu())
    return Printout(result, *alignment_lines(result), kept=True)


def align_options(arguments: Mapping[str, Any]) -> AlignOptions:
    paths: dict[str, Any] = {
        name: arguments[name] and expand_user(arguments[name])
        for name in ("photos", "out", "images", "landmarks")
    }
    plain = "side", "min_face", "person_depth", "outage_seconds", "skip_missing", "update", "allow_drop"
    return AlignOptions(
        **paths,
        **{name: arguments[name] for name in plain},
        detector=DetectorFlags.of(arguments).choice(arguments["precision"]),
    )


def alignment_lines(result: Mapping[str, Any]) -> list[str]:
    reasons = ", ".join(f"{reason}: {count:,}" for reason, count in result["reasons"].items())
    turns = f"Turned {result['turned']:,} upright, and kept {result['doubtful']:,} that may not be upright"
    size = f"{result['images']:,} photos of {result['identities']:,} identities"
    update = "Aligned {aligned:,} new or changed photos and dropped {dropped:,}. The set now holds {size}"
    return [
        update.format(**result["update"], size=size) if result["update"] else f"Aligned {size}",
        f"Skipped {result['skipped']:,} ({reasons}): {result['skipped_list']}" if reasons else "Skipped none",
        *([f"{turns}: {result['sources']}"] if result["turned"] or result["doubtful"] else []),
        f"Check the crops by eye: {result['contact_sheet']}",
    ]
