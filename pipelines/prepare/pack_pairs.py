"""A verification .bin, from a pair list and its crops or from pairs drawn among a set's people."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from ..data.formats.bin_file import write_bin
from ..data.open_images import open_images
from ..data.photos.reading import Reading
from ..evaluate.formats.pair_lists import names_pairs
from ..evaluate.protocols.pairs import PairSet, load_pairs
from ..inference.passes import require_readable
from ..metrics.verification import FOLDS, balanced_folds, consecutive_folds
from ..runtime.errors import InputError
from ..runtime.job import Job
from ..runtime.progress import working
from .scan import as_jpeg_or_png

log = logging.getLogger(__name__)

T = TypeVar("T")

MOST_DRAWN = 6000  # as in LFW


@dataclass(frozen=True)
class PackedPairs:
    images: int
    """The number of distinct images."""
    pairs: int


def pack_pairs(file: Path, out: Path, images: Path | None = None, depth: int | None = None) -> PackedPairs:
    """Write a pair list and its crops as a .bin, fold by fold, since its folds are its consecutive tenths.

    If `file` is a set of people instead, the pairs are drawn at random.
    """
    if file.suffix.lower() == ".bin":
        raise InputError(f"{file}: is a .bin already. Give a pairs list.")
    if os.path.lexists(out):
        raise InputError(f"{out}: already exists. Choose a new name.")
    listed = load_pairs(file, images) if names_pairs(file) else _drawn_from(file, depth)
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


def draw_pairs(people: Sequence[Sequence[T]], count: int, rng: np.random.Generator) -> list[T]:
    """Return the images of `count` pairs, genuine and impostor by turns. All people are equally likely."""
    images = []
    for pair in range(count):
        one, other = (people[at] for at in rng.choice(len(people), 2, replace=False).tolist())
        first, second = rng.choice(len(one), 2, replace=False).tolist()
        images += [one[first], other[int(rng.integers(len(other)))] if pair % 2 else one[second]]
    return images


def _drawn_from(folder: Path, depth: int | None) -> PairSet:
    """Draw distinct pairs from a set's people, so that ten folds each have as many of both kinds."""
    images = open_images(folder, Reading(depth), people=True)
    order = images.labels.argsort(kind="stable")
    everybody = np.split(order, np.flatnonzero(np.diff(images.labels[order])) + 1)
    people = [own.tolist() for own in everybody if len(own) > 1 and images.person(own[0])]
    drawn = draw_pairs(people, 2 * MOST_DRAWN, np.random.default_rng(0)) if len(people) > 1 else []
    pairs = list(map(tuple, np.sort(np.reshape(drawn, (-1, 2))).tolist()))
    by_turns = list(zip(dict.fromkeys(pairs[::2]), dict.fromkeys(pairs[1::2]), strict=False))
    if not (count := min(len(by_turns) // FOLDS * FOLDS * 2, MOST_DRAWN)):
        raise InputError(f"{folder}: gives under {FOLDS} pairs of a kind. Add people with several images.")
    used, places = np.unique(by_turns[: count // 2], return_inverse=True)
    images = images.take(used)
    require_readable(images.unchecked(), Job.without_torch(), "Replace or remove them.")
    return PairSet(folder, images, places.reshape(-1, 2), np.arange(count) % 2 == 0, consecutive_folds(count))
