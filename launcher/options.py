"""The arguments and options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ..pipelines.detect.config import DetectorConfig
    from ..pipelines.recognize.config import FaceConfig

Config = Annotated[str, typer.Argument(help="A preset's name or a YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.lr=0.05.")
]
Model = Annotated[Path, typer.Argument(help="A run folder, or a .safetensors, .pt or .onnx file.")]
Nproc = Annotated[int, typer.Option(min=1, help="Ranks to start on this machine: one for each GPU.")]
NoFlip = Annotated[bool, typer.Option("--no-flip", help="Do not add the embedding of the mirror image.")]
DETECTOR_HELP = "A detector's run folder or .safetensors file, an SCRFD or YuNet .onnx file, or `default`."
Detector = Annotated[str, typer.Option(help=DETECTOR_HELP)]
LandmarkCnn = Annotated[Path | None, typer.Option(help="A trained landmark CNN, to follow FaceBoxes.")]
DetectSide = Annotated[int, typer.Option(min=64, max=4096, help="Shrink larger photos to this longer side.")]
MinScore = Annotated[float, typer.Option(min=0, max=1, help="The least score of a face.")]
Images = Annotated[Path | None, typer.Option(help="The folder that a list's paths start from.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def new_app(description: str) -> typer.Typer:
    return typer.Typer(help=description, no_args_is_help=True, pretty_exceptions_enable=False)


def detector_config(source: str, overrides: list[str] | None) -> DetectorConfig:
    from ..pipelines.detect.config import DetectorConfig
    from ..pipelines.runtime.config import load_config

    return load_config(DetectorConfig, source, overrides or [])


def face_config(source: str, overrides: list[str] | None) -> FaceConfig:
    from ..pipelines.recognize.config import FaceConfig
    from ..pipelines.runtime.config import load_config

    return load_config(FaceConfig, source, overrides or [])
