"""A pairs list and its crops, as one verification .bin."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..data.formats.bin_file import write_bin
from ..evaluate.protocols.pairs import load_pairs
from ..metrics.verification import FOLDS, balanced_folds, consecutive_folds
from ..runtime.errors import InputError
from ..runtime.progress import working
from .scan import as_jpeg_or_png

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PackedPairs:
    images: int
    """The number of distinct images."""
    pairs: int


def pack_pairs(file: Path, out: Path, images: Path | None = None) -> PackedPairs:
    """Write a pair list and its crops as a .bin, fold by fold, since its folds are its consecutive tenths."""
    if file.suffix.lower() == ".bin":
        raise InputError(f"{file}: is a .bin already. Give a pairs list.")
    if os.path.lexists(out):
        raise InputError(f"{out}: already exists. Choose a new name.")
    listed = load_pairs(file, images)
    order = listed.folds.argsort(kind="stable")
    if not np.array_equal(listed.folds[order], consecutive_folds(len(order))):
        if listed.folds.max() + 1 != FOLDS:  # half of a fold can have one kind of pair
            order = order[balanced_folds(listed.same[order]).argsort(kind="stable")]
        log.warning("%s: its folds are not ten equal ones, so the .bin's accuracy can differ a little.", file)
    with working("Packing"):
        encoded = [as_jpeg_or_png(listed.images.read(at)) for at in range(len(listed.images))]
        pictures = [encoded[at] for at in listed.pairs[order].ravel()]
        write_bin(out, pictures, listed.same[order].tolist(), [images, *listed.images.sources()])
    return PackedPairs(len(encoded), len(order))
