"""What an alignment is asked to do. It imports nothing heavy."""

from dataclasses import dataclass, field
from pathlib import Path

from ..detect.choice import DetectorChoice
from ..runtime.errors import InputError

SIDES = 112, 120
MIN_FACE = 20


@dataclass(frozen=True)
class AlignOptions:
    photos: Path
    """A folder with a subfolder a person, or a list of paths and people."""
    out: Path
    images: Path | None = None
    """Where a list's paths start from. By default its own folder."""
    landmarks: Path | None = None
    """A list of five landmarks a photo, to use instead of a detector."""
    detector: DetectorChoice = field(default_factory=DetectorChoice)
    side: int = SIDES[0]
    min_face: int = MIN_FACE
    """Skip a face whose crop would span fewer of the photo's pixels."""

    def __post_init__(self) -> None:
        if self.side not in SIDES:
            raise InputError(f"--side: there is no template for {self.side}. Give 112 or 120.")
        if self.landmarks and self.detector != DetectorChoice():
            raise InputError("--landmarks: skips detection, so the detector's options have no use. Drop one.")
