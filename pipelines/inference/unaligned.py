"""Telling whole photos from aligned crops of an unusual size, where no detector was asked for."""

from functools import cache

import numpy as np

from ..data.photos.image_set import ImageSet
from ..data.photos.template import TEMPLATE, TEMPLATE_SIDE
from ..detect.detector import Detector
from ..detect.opening import open_detector
from ..runtime.errors import InputError
from .cropping import doubt_about
from .main_face import main_faces

SAMPLED = 16
MOST_OFFSET = 10  # pixels of the template. Aligned faces lie about 3 from it, and LFW's photos 14


def is_unaligned(image: np.ndarray) -> bool:
    """Whether it clearly shows a face whose landmarks are far from the template's."""
    height, width = image.shape[:2]
    if max(height, width) <= TEMPLATE_SIDE:  # too small to tell
        return False
    (face,) = main_faces(_detector(), [image])
    if isinstance(face, str) or doubt_about(face, _detector()):
        return False
    points = face.landmarks / (width, height) * TEMPLATE_SIDE
    return bool(np.abs(points @ (1, 1j) - TEMPLATE).mean() > MOST_OFFSET)


def are_unaligned(images: ImageSet) -> bool:
    """Whether most of a sample of the images are whole photos."""
    if images.are_crops or images.landmarks is not None:
        return False
    found = list(map(is_unaligned, images.sample(SAMPLED).decoded()))
    return sum(found) > len(found) / 2


def require_aligned(images: ImageSet) -> None:
    """Refuse whole photos that are to be embedded as they are."""
    if are_unaligned(images):
        raise InputError(
            f"{images.path}: its faces are not aligned, so their embeddings would be wrong. Drop --aligned "
            "if you gave it, or else run `svface align` on the photos first."
        )


@cache
def _detector() -> Detector:
    return open_detector(None, "cpu", landmarks=True)
