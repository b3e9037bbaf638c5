"""The crops on which a smaller file is calibrated and checked."""

from functools import partial
from pathlib import Path

import numpy as np

from ..data.open_images import open_images
from ..detect.stream import read_photo
from ..inference.embedder import Embedder
from ..inference.extraction import warn_of_sizes
from ..runtime.errors import InputError

FEWEST_CROPS = 10


def real_crops(data: Path, count: int, embedder: Embedder) -> list[np.ndarray]:
    """Return up to `count` readable crops, spread evenly over a folder, a list, a data set or a .bin."""
    images = open_images(data)
    wanted = np.linspace(0, len(images) - 1, min(count, len(images))).astype(int).tolist()
    decoded = (read_photo(partial(images.read, at)) for at in wanted)
    crops, unusual = [], 0
    for crop in (each for each in decoded if isinstance(each, np.ndarray)):
        unusual += crop.shape[:2] not in embedder.usual_sizes
        crops.append(embedder.stacked([crop])[0])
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
