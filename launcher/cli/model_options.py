"""The options of the commands that run a trained network."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ...pipelines.detect.choice import DEFAULT, MIN_SCORE, SIDE, DetectorChoice
from ...pipelines.inference.options import ModelChoice
from ...pipelines.models.preprocessing import Overrides
from ...pipelines.runtime.errors import InputError
from ...pipelines.runtime.files import expand_user
from .option_groups import OptionGroup

DETECTOR_HELP = (
    "A detector's run folder or .safetensors file, an SCRFD or YuNet .onnx file, hf://OWNER/REPO/FILE, "
    "or `default`."
)
Detector = Annotated[str, typer.Option(help=DETECTOR_HELP)]
LandmarkCnn = Annotated[Path | None, typer.Option(help="A trained landmark CNN, to follow FaceBoxes.")]
DetectSide = Annotated[int, typer.Option(min=64, max=4096, help="Shrink larger photos to this longer side.")]
MinScore = Annotated[float, typer.Option(min=0, max=1, help="The minimum detection score.")]
Precision = Annotated[
    Literal["float32", "float16", "bfloat16"],
    typer.Option(help="The dtype of inference. float16 and bfloat16 are mixed precision, for a GPU."),
]


@dataclass(frozen=True, kw_only=True)
class PreprocessingFlags(OptionGroup):
    """How a model wants its input, where its file does not say."""

    mean: Annotated[
        str | None,
        typer.Option(
            metavar="R,G,B",
            help="The model takes (x - mean) / std, for x from 0 to 255. One number serves all channels.",
        ),
    ] = None
    std: Annotated[str | None, typer.Option(metavar="R,G,B", help="The divisor in that normalisation.")] = (
        None
    )
    bgr: Annotated[
        bool | None, typer.Option("--bgr/--rgb", help="The channel order that the model takes.")
    ] = None

    @property
    def overrides(self) -> Overrides:
        return Overrides.parse(self.mean, self.std, self.bgr)


@dataclass(frozen=True, kw_only=True)
class EmbeddingFlags(PreprocessingFlags):
    """How a model embeds aligned crops."""

    no_flip: Annotated[
        bool, typer.Option("--no-flip", help="Skip test-time flipping, which adds the mirror image.")
    ] = False
    precision: Precision = "float32"

    @property
    def flip(self) -> bool:
        return not self.no_flip


@dataclass(frozen=True, kw_only=True)
class DetectorFlags(OptionGroup):
    """Which detector finds the faces, and how."""

    detector: Detector = DEFAULT
    landmark_cnn: LandmarkCnn = None
    detect_side: DetectSide = SIDE
    min_score: MinScore = MIN_SCORE

    def choice(self, precision: str = "float32") -> DetectorChoice:
        landmark_cnn = expand_user(self.landmark_cnn) if self.landmark_cnn else None
        return DetectorChoice(self.detector, landmark_cnn, self.detect_side, self.min_score, precision)


@dataclass(frozen=True, kw_only=True)
class RecognizerFlags(DetectorFlags, EmbeddingFlags):
    """How photos, or aligned crops, become embeddings."""

    aligned: Annotated[bool, typer.Option("--aligned", help="The images are aligned face crops.")] = False

    def __post_init__(self) -> None:
        if self.aligned and self.choice() != DetectorChoice():
            raise InputError("--aligned: skips detection, so the detector's options have no use. Drop one.")

    @property
    def finder(self) -> DetectorChoice | None:
        """The detector that finds the faces, or None for aligned crops."""
        return None if self.aligned else self.choice(self.precision)

    def model(self, path: Path) -> ModelChoice:
        return ModelChoice(path, self.finder, self.flip, self.overrides, self.precision)


def far_option(text: str) -> Any:
    return typer.Option(metavar="RATE", callback=_checked_rate, help=text)


def _checked_rate(rate: float | None) -> float | None:
    if rate is not None and not 0 < rate < 1:
        raise typer.BadParameter(f"{rate:g} is no rate. Give a fraction above 0 and below 1, such as 1e-3.")
    return rate
