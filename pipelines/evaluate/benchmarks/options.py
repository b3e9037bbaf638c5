"""The options of `svface eval`. It imports nothing heavy."""

from dataclasses import dataclass, field
from pathlib import Path

from ...detect.choice import DetectorChoice
from ...models.preprocessing import Overrides


@dataclass(frozen=True)
class Evaluation:
    model: Path
    """A run folder, a .safetensors, .onnx or torch file, or saved embeddings in an .npz file."""
    images: Path | None = None
    """The folder that a list's paths are relative to. By default it is the list's own."""
    flip: bool = True
    cache: bool = True
    save: Path | None = None
    """A JSON file for the results. A finished run stores them in its folder in any case."""
    overrides: Overrides = field(default_factory=Overrides)
    precision: str = "float32"
    gallery_model: Path | None = None
    """Embeds the second image of each pair."""
    groups: Path | None = None
    far: float | None = None
    pictures: bool = False
    """Keep the pictures of the worst pairs in `save`, and of the pairs that got worse anywhere."""
    baseline: Path | None = None
    """An older model to compare with."""
    baseline_overrides: Overrides = field(default_factory=Overrides)
    overwrite: bool = False
    """Replace results of other images in `save`, and stored thresholds that rest on more people."""


@dataclass(frozen=True)
class Verifying:
    """The options that only `eval verify` has."""

    people: Path
    detector: DetectorChoice | None = field(default_factory=DetectorChoice)
    """None if the images are aligned crops."""
    person_depth: int | None = None
    store_thresholds: bool = False
