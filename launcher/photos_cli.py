"""The commands that take raw photos: `svface detect` and `svface align`."""

import json
import logging
import os
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ..pipelines.align.options import MIN_FACE, AlignOptions
from ..pipelines.detect.choice import DEFAULT, MIN_SCORE, SIDE, DetectorChoice
from . import works
from .launch import launch
from .options import AsJson, Detector, DetectSide, Images, LandmarkCnn, MinScore, Nproc
from .output import say, show, stdout_kept_clean

log = logging.getLogger(__name__)


def detect(
    images: Annotated[Path, typer.Argument(help="A photo, or a folder of them, searched at any depth.")],
    draw: Annotated[Path | None, typer.Option(help="A new folder for copies with the faces marked.")] = None,
    detector: Detector = DEFAULT,
    landmark_cnn: LandmarkCnn = None,
    detect_side: DetectSide = SIDE,
    min_score: MinScore = MIN_SCORE,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a photo.")] = False,
) -> None:
    """Find faces, each with a box, a score and five landmarks."""
    from ..pipelines.detect.find import find_faces

    choice = DetectorChoice(detector, landmark_cnn, detect_side, min_score)
    for photo in find_faces(images, choice, draw, show_progress=not sys.stdout.isatty()):
        if "error" in photo:
            log.warning("%s: %s", images / photo["path"], photo["error"])
        if as_json:
            say(json.dumps(photo))
        elif "error" not in photo:
            say(f"{photo['path']}: {len(photo['faces'])} face{'s' * (len(photo['faces']) != 1)}")


def align(
    context: typer.Context,
    photos: Annotated[Path, typer.Argument(help="A folder a person, or a list of paths and people.")],
    out: Annotated[Path, typer.Argument(help="A new folder for the data set, or one to go on with.")],
    images: Images = None,
    landmarks: Annotated[
        Path | None, typer.Option(help="A list of `path x1 y1 .. x5 y5` to use instead of a detector.")
    ] = None,
    side: Annotated[int, typer.Option(help="The crops' side: 112 or 120.")] = 112,
    min_face: Annotated[int, typer.Option(min=0, help="Skip faces that span fewer pixels.")] = MIN_FACE,
    detector: Detector = DEFAULT,
    landmark_cnn: LandmarkCnn = None,
    detect_side: DetectSide = SIDE,
    min_score: MinScore = MIN_SCORE,
    nproc: Nproc = 1,
    as_json: AsJson = False,
) -> None:
    """Turn photos into a data set of aligned crops, which `train` and `pack` read."""
    with stdout_kept_clean():
        result = launch(partial(works.align, align_options(context.params)), nproc)
    show(result, as_json, *alignment_lines(result))


def align_options(arguments: Mapping[str, Any]) -> AlignOptions:
    def path(name: str) -> Any:
        return arguments[name] and Path(os.path.expanduser(arguments[name]))  # noqa: PTH111

    choice = DetectorChoice(
        arguments["detector"], path("landmark_cnn"), arguments["detect_side"], arguments["min_score"]
    )
    paths = map(path, ("photos", "out", "images", "landmarks"))
    return AlignOptions(*paths, detector=choice, side=arguments["side"], min_face=arguments["min_face"])  # type: ignore[misc]


def alignment_lines(result: Mapping[str, Any]) -> list[str]:
    reasons = ", ".join(f"{reason}: {count:,}" for reason, count in result["reasons"].items())
    return [
        f"Aligned {result['images']:,} photos of {result['identities']:,} identities",
        f"Skipped {result['skipped']:,} ({reasons}): {result['skipped_list']}" if reasons else "Skipped none",
        f"Check the crops by eye: {result['contact_sheet']}",
    ]
