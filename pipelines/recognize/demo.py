"""The demo's data and config."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from ..data.synthetic import write_synthetic
from ..runtime.config import load_config
from ..runtime.files import atomic
from .config import FaceConfig

log = logging.getLogger(__name__)

PEOPLE, IMAGES_EACH, PAIRS = 600, 8, 600


def prepare_demo(out: Path, overrides: Sequence[str] = ()) -> tuple[FaceConfig, int]:
    """Render synthetic faces into `out`, unless they are there. Return the config and its number of ranks."""
    faces = out.expanduser().absolute() / "synthetic-faces"
    places = [f"out={faces.parent}", f"data.train={faces / 'train'}", f"data.val={faces / 'synthetic.bin'}"]
    config = load_config(FaceConfig, "demo", [*places, *overrides])
    if not faces.exists():
        log.info("Rendering %d synthetic people. They show that svface works, not how well.", PEOPLE)
        with atomic(faces) as draft:
            write_synthetic(draft, people=PEOPLE, images_each=IMAGES_EACH, pairs=PAIRS)
    return config, 1 if torch.cuda.device_count() == 1 else 2  # ranks cannot share a GPU
