"""Which detector a command uses. It imports nothing heavy."""

from dataclasses import dataclass
from os import PathLike
from pathlib import PurePath

from ..runtime.errors import InputError

DEFAULT = "default"
SIDE, MIN_SCORE = 640, 0.5
PRECISIONS = "float32", "float16", "bfloat16"


@dataclass(frozen=True)
class DetectorChoice:
    detector: str | PathLike[str] = DEFAULT
    """A detector's run folder, its .safetensors file, an .onnx file, or `default` for the shipped one.

    A file may be on the Hugging Face hub: hf://OWNER/REPO/FILE.
    """
    landmark_cnn: str | PathLike[str] | None = None
    """The run folder or .safetensors file of a landmark CNN, for a detector that finds only boxes."""
    side: int = SIDE
    """A larger photo is shrunk to this longer side."""
    min_score: float = MIN_SCORE
    precision: str = "float32"
    """The type in which torch runs the network. ONNX files keep their own."""

    def __post_init__(self) -> None:
        require_precision(self.precision)

    @property
    def name(self) -> str:
        """The detector's name without its folder, since it is stored in files that get passed on."""
        return PurePath(self.detector).name


def require_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"precision: {precision!r} will not do. Give one of {', '.join(PRECISIONS)}.")
