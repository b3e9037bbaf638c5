"""The options of `svface align`. It imports nothing heavy."""

from dataclasses import dataclass, field
from pathlib import Path

from ...detect.choice import DetectorChoice
from ...runtime.errors import InputError
from ...runtime.outages import OUTAGE_SECONDS

SIDES = 112, 120
MIN_FACE = 20


@dataclass(frozen=True)
class AlignOptions:
    photos: Path
    """One folder per identity, a list of paths and identities, or a RecordIO set."""
    out: Path
    images: Path | None = None
    """The folder that a list's paths are relative to. By default it is the list's own folder."""
    landmarks: Path | None = None
    """A list of five landmarks per photo, to use instead of a detector."""
    detector: DetectorChoice = field(default_factory=DetectorChoice)
    side: int = SIDES[0]
    min_face: int = MIN_FACE
    """Skip a face whose crop would span fewer of the photo's pixels."""
    person_depth: int | None = None
    """How many folder levels of a photo's path name its identity."""
    outage_seconds: float = OUTAGE_SECONDS
    """How long to wait for storage that has gone away."""
    skip_missing: bool = False
    """Skip photos that have vanished since they were listed, instead of treating that as an outage."""
    update: bool = False
    """Bring a finished set level with its photos."""
    allow_drop: bool = False
    """Let an update drop much of the set."""

    def __post_init__(self) -> None:
        if self.side not in SIDES:
            raise InputError(f"--side: there is no template for {self.side}. Give 112 or 120.")
        if self.allow_drop and not self.update:
            raise InputError("--allow-drop: is for an update. Add --update, or drop it.")
        if self.landmarks and self.detector != DetectorChoice():
            raise InputError(
                "--landmarks: skips detection, so the detector's options have no effect. Drop one."
            )
