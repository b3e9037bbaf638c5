"""Which detector a command uses. It imports nothing heavy."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT = "default"
SIDE, MIN_SCORE = 640, 0.5


@dataclass(frozen=True)
class DetectorChoice:
    detector: str | Path = DEFAULT
    """A detector's run folder, its .safetensors file, an .onnx file, or `default` for the shipped one."""
    landmark_cnn: Path | None = None
    """The run folder or .safetensors file of a landmark CNN, for a detector that finds only boxes."""
    side: int = SIDE
    """A larger photo is shrunk to this longer side."""
    min_score: float = MIN_SCORE
