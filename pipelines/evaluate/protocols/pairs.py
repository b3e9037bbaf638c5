"""A verification set, from a .bin or a pairs list."""

import hashlib
import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from ...data.formats.bin_file import open_bin
from ...data.open_images import images_named
from ...data.photos.image_set import ImageSet
from ...data.photos.images import inline_jpeg, resize, shrunk
from ...data.photos.reading import Reading
from ...inference.embedder import Embedder
from ...inference.extraction import Extractor, embed_images
from ...inference.passes import LONG_WORK, require_readable
from ...metrics.roc import Impostors, tar_at_far
from ...metrics.verification import (
    FARS,
    FOLDS,
    Verification,
    consecutive_folds,
    one_sided_folds,
    verify_cosines,
)
from ...report.results import Comparison, Curves, Results, WorstPair, digest
from ...runtime.errors import InputError, explained_read
from ...runtime.job import Job
from ...runtime.outages import Patience, require_still_there
from ...runtime.progress import working
from ..formats.pair_lists import read_pair_list
from .baseline import compare_listed_pairs
from .pair_groups import people_of, rate_groups

log = logging.getLogger(__name__)

T = TypeVar("T")

WORST, PICTURE_SIDE = 6, 80
PAIRS_AT_ONCE = 8192
INVERTED_AUC, PAIRS_BEYOND_CHANCE = 0.25, 100


@dataclass(frozen=True)
class PairSet:
    file: Path
    images: ImageSet
    """Each distinct image once."""
    pairs: np.ndarray
    """[P, 2] indices into `images`."""
    same: np.ndarray
    folds: np.ndarray
    names: Sequence[str] = ()
    """Each image's path in a list."""
    folds_assumed: bool = False
    groups: Sequence[str] = ()
    """Each image's group, or "". It is empty if the list has no groups."""

    def fingerprint(self) -> str:
        """Return a digest of the pairs and their images' files, which a copy of the set shares."""
        files = [hashlib.sha256(self.images.read(at)).digest() for at in range(len(self.images))]
        return digest(files, self.pairs, self.same)


def load_pairs(
    file: Path, images: Path | None = None, patience: Patience | None = None, *, was_there: bool = False
) -> PairSet:
    """Read a set and decode each of its images once, so that a set which loads can be scored.

    A list's images are below `images`, or else where its layout keeps them: mostly beside it.
    If the set `was_there` earlier, a missing file raises `StorageUnavailable`, as it does after loading.
    """
    if was_there:
        require_still_there([file])
    pairs = read_pairs(file, images, patience)
    restore = (
        "Restore them, put the list beside them, or in `eval` and `pack` name their folder with --images."
    )
    remedy = restore if pairs.names else "Copy or make the file again."
    require_readable(pairs.images if was_there else pairs.images.unchecked(), Job.without_torch(), remedy)
    return pairs


def read_pairs(file: Path, images: Path | None = None, patience: Patience | None = None) -> PairSet:
    """Read a set without its images."""
    reading = Reading(images=images, patience=patience or Patience())
    with explained_read(file, "Give a .bin or a pairs list."):
        return _from_bin(file) if file.suffix.lower() == ".bin" else _from_list(file, reading)


def embed_pairs(embedder: Embedder, pairs: PairSet, job: Job, *, flip: bool = True) -> np.ndarray:
    """Return the unit embeddings of a loaded set's images, in silence. All ranks share the work."""
    if len(pairs.images) < LONG_WORK:  # a run that is told to stop at its last step may as well finish
        job = replace(job, should_stop=lambda: False)
    found = embed_images(Extractor(embedder, flip=flip), pairs.images, job, show=False)
    found.require_all()
    return found.unit()


def score_pairs(embeddings: np.ndarray, pairs: PairSet, *, flip: bool) -> Verification:
    return verify_cosines(_cosines(embeddings, pairs), pairs.same, pairs.folds, flip=flip)


def are_reversed(pairs: PairSet, auc: float) -> bool:
    """Return whether the impostors score so much higher that the label 1 must mean two people."""
    return auc < INVERTED_AUC and len(pairs.same) >= PAIRS_BEYOND_CHANCE


def pair_results(
    embeddings: np.ndarray,
    pairs: PairSet,
    *,
    flip: bool,
    pictures: bool = True,
    far: float | None = None,
    gallery: np.ndarray | None = None,
) -> Results:
    """Score a set in full. Groups are compared at `far`, and `gallery` embeds each pair's second image."""
    scores = _cosines(embeddings, pairs, gallery)
    found, folds = verify_cosines(scores, pairs.same, pairs.folds, flip=flip), len(np.unique(pairs.folds))
    if found.auc < INVERTED_AUC:
        log.warning("%s: its impostors score higher. Check that label 1 means one person.", pairs.file)
    if far and far not in FARS:
        asked = tar_at_far(scores[pairs.same], scores[~pairs.same], far)
        found = replace(
            found, tar_at_far=tuple(sorted((*found.tar_at_far, asked), key=lambda each: -each.far))
        )
    groups = (
        rate_groups(scores, pairs.pairs, pairs.same, pairs.names, pairs.groups, far) if pairs.groups else None
    )
    origin = "assumed folds" if pairs.folds_assumed else "folds"
    order = scores.argsort(kind="stable")
    worst = [*order[pairs.same[order]][:WORST], *order[~pairs.same[order]][::-1][:WORST]]
    return Results(
        name=pairs.file.stem,
        inputs=digest(
            pairs.names or list(map(pairs.images.read, range(len(pairs.images)))), pairs.pairs, pairs.same
        ),
        figures={**asdict(found), "folds": folds, "folds_assumed": pairs.folds_assumed}
        | (groups.figures if groups else {}),
        headlines={"Accuracy": found.accuracy},
        notes=[
            f"Standard deviation {found.accuracy_std:.4f} over {folds} {origin}",
            f"Cosine threshold {found.threshold:.3f}, AUC {found.auc:.4f}, EER {found.eer:.4f}",
        ],
        curves=Curves.of(scores[pairs.same], Impostors.of(scores[~pairs.same]), found.tar_at_far),
        worst=[_shown(pairs, pairs.pairs[at], pairs.same[at], scores[at], pictures) for at in worst],
        groups=groups,
    )


def compare_pairs(
    embeddings: np.ndarray,
    baseline: np.ndarray,
    pairs: PairSet,
    pictures: bool,
    gallery: np.ndarray | None = None,
) -> Comparison:
    """Compare the accuracy of `embeddings` with that of an older model's."""
    scores = np.column_stack([_cosines(embeddings, pairs, gallery), _cosines(baseline, pairs)])
    people = people_of(pairs.pairs, pairs.same, pairs.names or [""] * len(pairs.images))
    describe = partial(_shown, pairs, pictures=pictures)
    return compare_listed_pairs(scores, pairs.pairs, pairs.same, pairs.folds, people, pairs.groups, describe)


def thumbnail(images: ImageSet, at: int) -> str:
    """Return a small JPEG of an image, in base64."""
    pixels = images.pixels(at)
    is_square = pixels.shape[0] == pixels.shape[1]
    small = resize(pixels, PICTURE_SIDE) if is_square else shrunk(pixels, PICTURE_SIDE / pixels.shape[1])
    return inline_jpeg(small)


def _cosines(embeddings: np.ndarray, pairs: PairSet, gallery: np.ndarray | None = None) -> np.ndarray:
    """Return each pair's cosine. It works in chunks, since the embeddings of BFW's pairs would take 4 GB."""
    parts = np.split(pairs.pairs, range(PAIRS_AT_ONCE, len(pairs.pairs), PAIRS_AT_ONCE))
    gallery = embeddings if gallery is None else gallery
    sides = ((embeddings[part[:, 0]], gallery[part[:, 1]]) for part in parts)
    return np.concatenate([np.einsum("ij,ij->i", *both, dtype=np.float64) for both in sides])


def _shown(pairs: PairSet, both: np.ndarray, same: bool, score: float, pictures: bool) -> WorstPair:
    at = (pairs.pairs == both).all(1).argmax()
    first, second = (pairs.names[i] if pairs.names else f"image {2 * at + n}" for n, i in enumerate(both))
    jpegs = [thumbnail(pairs.images, i) for i in both if pictures]
    return WorstPair(same=bool(same), score=score, names=(first, second), jpegs=jpegs)


def _from_bin(file: Path) -> PairSet:
    images, pairs, same = open_bin(file)
    folds = consecutive_folds(len(same))
    _require_enough(file, same, folds, FOLDS)
    if (one_sided := one_sided_folds(same, folds)) > FOLDS // 2:
        log.warning(
            "%s: seems sorted by label, for %d of its ten folds hold one kind of pair. They stay as "
            "insightface cuts them, which skews the accuracy. `svface pack` evens out a list's folds.",
            file,
            one_sided,
        )
    return PairSet(file, images, pairs, same, folds)


def _from_list(file: Path, reading: Reading) -> PairSet:
    with working("Reading the pairs"):
        listed = read_pair_list(file)
    same = np.array(listed.same, dtype=bool)
    _require_enough(file, same, listed.fold_of, listed.folds)
    mentions, positions = _distinct(listed.images, lambda mention: mention.path)
    paths = [mention.path for mention in mentions]
    named = images_named(file, paths, reading, listed.folder)
    # Each name is looked up once, and two can lead to one image.
    firsts, places = reading.patience.retry_on_outage(lambda: _distinct(range(len(named)), named.describe))
    images = replace(named, lines=[mention.line for mention in mentions]).take(np.array(firsts))
    names, groups = [paths[at] for at in firsts], [mentions[at].group for at in firsts]
    pairs = places[positions].reshape(-1, 2)
    return PairSet(
        file, images, pairs, same, listed.fold_of, names, listed.folds_assumed, groups * any(groups)
    )


def _require_enough(file: Path, same: np.ndarray, folds: np.ndarray, count: int) -> None:
    if same.all() or not same.any() or len(np.unique(folds)) < count:
        raise InputError(
            f"{file}: has {same.sum()} genuine and {(~same).sum()} impostor pairs. Verification needs both "
            f"kinds, and enough to fill {count} folds: add pairs."
        )


def _distinct(items: Iterable[T], key: Callable[[T], Hashable]) -> tuple[list[T], np.ndarray]:
    """Return the first item with each key, and every item's position among those."""
    first: dict[Hashable, tuple[int, T]] = {}
    positions = [first.setdefault(key(item), (len(first), item))[0] for item in items]
    return [item for _, item in first.values()], np.array(positions)
