"""The crops on which a smaller file is calibrated and checked."""

from pathlib import Path

import numpy as np

from ..data.open_images import open_images
from ..data.photos.images import resize
from ..inference.embedder import Embedder
from ..inference.extraction import warn_of_sizes
from ..runtime.errors import InputError

FEWEST_CROPS = 10


def real_crops(data: Path, count: int, embedder: Embedder) -> list[np.ndarray]:
    """Return up to `count` readable crops, spread evenly over a folder, a list, a data set or a .bin."""
    images = open_images(data)
    wanted = images.take(np.linspace(0, len(images) - 1, min(count, len(images))).astype(int))
    crops, unusual = [], 0
    for crop in wanted.decoded():
        unusual += crop.shape[:2] not in embedder.usual_sizes
        crops.append(resize(crop, embedder.side))
    if len(crops) < FEWEST_CROPS:
        raise InputError(
            f"--calibrate {data}: gave {len(crops)} readable crops. Give at least {FEWEST_CROPS}, and "
            f"{count} if you can."
        )
    if unusual > len(crops) / 2:
        raise InputError(
            f"--calibrate {data}: its images are not {embedder.side} pixels square, so they seem to be "
            "photos. Run `svface align` on them, and give its output."
        )
    warn_of_sizes(unusual, len(crops))
    return crops
