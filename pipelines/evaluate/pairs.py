"""A verification set, from a .bin or a pairs list."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..runtime.errors import InputError
from .bin_file import read_bin
from .crops import Crop, check_crops
from .pair_lists import read_pair_list
from .verification import FOLDS, balanced_folds, consecutive_folds


@dataclass(frozen=True)
class PairSet:
    file: Path
    crops: list[Crop]
    """Each distinct image once."""
    pairs: np.ndarray
    """[P, 2] positions in `crops`."""
    same: np.ndarray
    folds: np.ndarray


def load_pairs(file: Path, images: Path | None = None) -> PairSet:
    """Read a set and decode each of its images once, so that a set which loads can be scored.

    A list's images are below `images`, or else beside the list.
    """
    try:
        return _from_bin(file) if file.suffix.lower() == ".bin" else _from_list(file, images or file.parent)
    except OSError as error:
        raise InputError(
            f"{file}: cannot be read ({error.strerror}). Give a .bin or a pairs list."
        ) from error


def _from_bin(file: Path) -> PairSet:
    images, same = read_bin(file)
    crops = (Crop(f"image {i} (pair {i // 2})", image) for i, image in enumerate(images))
    return _checked(file, crops, same, consecutive_folds(len(same)), FOLDS, "Copy or make the file again.")


def _from_list(file: Path, images: Path) -> PairSet:
    listed = read_pair_list(file)
    same = np.array(listed.same, dtype=bool)
    paths = [_locate(images / mention.path) for mention in listed.images]
    crops = (Crop(f"line {m.line}, {path}", path) for m, path in zip(listed.images, paths, strict=True))
    remedy = "Restore them, put the list beside them, or in `svface eval` name their folder with --images."
    return _checked(file, crops, same, balanced_folds(same, listed.folds), listed.folds, remedy)


def _locate(path: Path) -> Path:
    """Lists name the original JPEGs, and aligned copies of them are often PNGs."""
    png = path.parent / f"{path.stem}.png"
    return png if not path.exists() and png.exists() else path


def _checked(
    file: Path, mentions: Iterable[Crop], same: np.ndarray, folds: np.ndarray, fold_count: int, remedy: str
) -> PairSet:
    if same.all() or not same.any() or len(np.unique(folds)) < fold_count:
        raise InputError(
            f"{file}: has {same.sum()} genuine and {(~same).sum()} impostor pairs. Verification needs both "
            f"kinds, and enough to fill {fold_count} folds: add pairs."
        )
    distinct: dict[Path | bytes, tuple[int, Crop]] = {}
    positions = [distinct.setdefault(crop.source, (len(distinct), crop))[0] for crop in mentions]
    crops = [crop for _, crop in distinct.values()]
    check_crops(crops, file, remedy)
    return PairSet(file, crops, np.reshape(positions, (-1, 2)), same, folds)
