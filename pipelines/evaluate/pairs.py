"""A verification set, from a .bin or a pairs list."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from ..data.images import encode_jpeg, resize
from ..runtime.errors import InputError
from .bin_file import read_bin
from .crops import Crop, check_crops, locate
from .findings import Curves, Findings, WorstPair, digest
from .pair_lists import read_pair_list
from .roc import Impostors
from .verification import FOLDS, Verification, balanced_folds, consecutive_folds, verify_pairs

WORST, PICTURE_SIDE = 6, 80


@dataclass(frozen=True)
class PairSet:
    file: Path
    crops: list[Crop]
    """Each distinct image once."""
    pairs: np.ndarray
    """[P, 2] positions in `crops`."""
    same: np.ndarray
    folds: np.ndarray
    names: Sequence[str] = ()
    """Each crop's path in a list."""


def load_pairs(file: Path, images: Path | None = None) -> PairSet:
    """Read a set and decode each of its images once, so that a set which loads can be scored.

    A list's images are below `images`, or else beside the list.
    """
    pairs = read_pairs(file, images)
    restore = (
        "Restore them, put the list beside them, or in `eval` and `pack` name their folder with --images."
    )
    check_crops(pairs.crops, file, restore if pairs.names else "Copy or make the file again.")
    return pairs


def read_pairs(file: Path, images: Path | None = None) -> PairSet:
    try:
        return _from_bin(file) if file.suffix.lower() == ".bin" else _from_list(file, images or file.parent)
    except OSError as error:
        raise InputError(
            f"{file}: cannot be read ({error.strerror}). Give a .bin or a pairs list."
        ) from error


def score_pairs(embeddings: np.ndarray, pairs: PairSet, *, flip: bool) -> Verification:
    first, second = embeddings[pairs.pairs.T]
    return verify_pairs(first, second, pairs.same, pairs.folds, flip=flip)


def pair_findings(embeddings: np.ndarray, pairs: PairSet, *, flip: bool, pictures: bool = True) -> Findings:
    found = score_pairs(embeddings, pairs, flip=flip)
    scores = np.einsum("ij,ij->i", *embeddings[pairs.pairs.T], dtype=np.float64)
    order = scores.argsort(kind="stable")
    worst = [*order[pairs.same[order]][:WORST], *order[~pairs.same[order]][::-1][:WORST]]
    return Findings(
        name=pairs.file.stem,
        inputs=digest(pairs.names or [bytes(crop.source) for crop in pairs.crops], pairs.pairs, pairs.same),
        figures=asdict(found),
        headlines={"Accuracy": found.accuracy},
        notes=[
            f"Standard deviation over the folds {found.accuracy_std:.4f}",
            f"Cosine threshold {found.threshold:.3f}, AUC {found.auc:.4f}, EER {found.eer:.4f}",
        ],
        curves=Curves.of(scores[pairs.same], Impostors.of(scores[~pairs.same]), found.tar_at_far),
        worst=[_shown(pairs, at, scores[at], pictures) for at in worst],
    )


def _shown(pairs: PairSet, at: int, score: float, pictures: bool) -> WorstPair:
    both = pairs.pairs[at]
    first, second = (pairs.names[i] if pairs.names else f"image {2 * at + n}" for n, i in enumerate(both))
    small = [encode_jpeg(resize(pairs.crops[i].read(), PICTURE_SIDE)) for i in both if pictures]
    jpegs = [base64.b64encode(jpeg).decode() for jpeg in small]
    return WorstPair(same=bool(pairs.same[at]), score=score, names=(first, second), jpegs=jpegs)


def _from_bin(file: Path) -> PairSet:
    images, same = read_bin(file)
    crops = (Crop(f"image {i} (pair {i // 2})", image) for i, image in enumerate(images))
    return _distinct(file, crops, same, consecutive_folds(len(same)), FOLDS, [])


def _from_list(file: Path, images: Path) -> PairSet:
    listed = read_pair_list(file)
    same, names = np.array(listed.same, dtype=bool), [mention.path for mention in listed.images]
    paths = [locate(images / name) for name in names]
    crops = (Crop(f"line {m.line}, {path}", path) for m, path in zip(listed.images, paths, strict=True))
    return _distinct(file, crops, same, balanced_folds(same, listed.folds), listed.folds, names)


def _distinct(
    file: Path, mentions: Iterable[Crop], same: np.ndarray, folds: np.ndarray, count: int, names: list[str]
) -> PairSet:
    if same.all() or not same.any() or len(np.unique(folds)) < count:
        raise InputError(
            f"{file}: has {same.sum()} genuine and {(~same).sum()} impostor pairs. Verification needs both "
            f"kinds, and enough to fill {count} folds: add pairs."
        )
    distinct: dict[Path | bytes, tuple[int, Crop]] = {}
    positions = [distinct.setdefault(crop.source, (len(distinct), crop))[0] for crop in mentions]
    names = [names[at] for at in np.unique(positions, return_index=True)[1] if names]
    return PairSet(
        file, [c for _, c in distinct.values()], np.reshape(positions, (-1, 2)), same, folds, names
    )
