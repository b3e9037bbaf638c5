"""What a user asks of `svface eval`. It imports nothing heavy."""

from dataclasses import dataclass, field
from pathlib import Path

from ...models.preprocessing import Overrides


@dataclass(frozen=True)
class Evaluation:
    model: Path
    """A run folder, a .safetensors, .onnx or torch file, or saved embeddings in an .npz file."""
    images: Path | None = None
    """Where a list's paths start. By default beside the list."""
    flip: bool = True
    cache: bool = True
    save: Path | None = None
    """A file for the findings. A finished run keeps them in any case."""
    overrides: Overrides = field(default_factory=Overrides)
    precision: str = "float32"
