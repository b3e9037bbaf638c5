"""The options of the commands that run a trained network."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ...pipelines.detect.choice import DetectorChoice
from ...pipelines.runtime.errors import InputError

if TYPE_CHECKING:
    from ...pipelines.inference.recognizer import Recognizer

Precision = Annotated[
    Literal["float32", "float16", "bfloat16"],
    typer.Option(help="The dtype of inference. float16 and bfloat16 are mixed precision, for a GPU."),
]
Mean = Annotated[
    str | None,
    typer.Option(
        metavar="R,G,B",
        help="The model takes (x - mean) / std, for x from 0 to 255. One number serves all channels.",
    ),
]
Std = Annotated[str | None, typer.Option(metavar="R,G,B", help="The divisor in that normalisation.")]
Bgr = Annotated[bool | None, typer.Option("--bgr/--rgb", help="The channel order that the model takes.")]
Aligned = Annotated[bool, typer.Option("--aligned", help="The images are aligned face crops.")]


def far_option(text: str) -> Any:
    return typer.Option(metavar="RATE", callback=_checked_rate, help=text)


def _checked_rate(rate: float | None) -> float | None:
    if rate is not None and not 0 < rate < 1:
        raise typer.BadParameter(f"{rate:g} is no rate. Give a fraction above 0 and below 1, such as 1e-3.")
    return rate


def refuse_unused(choice: DetectorChoice, aligned: bool) -> None:
    if aligned and choice != DetectorChoice():
        raise InputError("--aligned: skips detection, so the detector's options have no use. Drop one.")


def open_recognizer(arguments: Mapping[str, Any]) -> "Recognizer":
    """From a command's model, its options for preprocessing, and its detector's."""
    from ...pipelines.inference.recognizer import Recognizer

    choice = DetectorChoice(
        *(arguments[key] for key in ("detector", "landmark_cnn", "detect_side", "min_score"))
    )
    refuse_unused(choice, arguments["aligned"])
    options = {key: arguments[key] for key in ("aligned", "mean", "std", "bgr", "precision")}
    return Recognizer(arguments["model"], flip=not arguments["no_flip"], detector=choice, **options)
