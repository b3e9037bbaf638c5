"""Which model a command runs on images, and how. This module imports nothing heavy."""

from dataclasses import dataclass, field
from pathlib import Path

from ..detect.choice import DetectorChoice
from ..models.preprocessing import Overrides


@dataclass(frozen=True)
class ModelChoice:
    path: Path
    detector: DetectorChoice | None = field(default_factory=DetectorChoice)
    """The detector that finds the faces, or None if the images are aligned crops."""
    flip: bool = True
    overrides: Overrides = field(default_factory=Overrides)
    precision: str = "float32"
