"""Pair lists in every layout: which one a file has, its pairs, and their folds."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...data.photos.image_lists import PHOTO_ENDING
from ...data.photos.images import is_photo_name
from ...metrics.verification import FOLDS, balanced_folds, consecutive_folds, one_sided_folds
from ...runtime.errors import InputError
from ...runtime.rows import MAX_TITLE_ROWS, Row, Table, bad_row, peek, whole_number
from . import cfp
from .pair_tables import Mention, Pair, filled, split_pair_row, table_pairs

log = logging.getLogger(__name__)

IMAGE_NAME = re.compile(rf"{PHOTO_ENDING}\b", re.IGNORECASE)
NOT_TEXT = "Save a pair list as UTF-8, from a spreadsheet or pandas as CSV. End a pickled set's name in .bin."


@dataclass(frozen=True)
class PairList:
    images: list[Mention]
    """Pair i is images 2i and 2i + 1."""
    same: list[bool]
    folds: int
    fold_of: np.ndarray
    """Each pair's fold, numbered from 0."""
    folds_assumed: bool
    folder: Path
    """The folder that the paths are relative to, unless the user names another."""


def names_pairs(path: Path) -> bool:
    """Return whether `read_pair_list` is the reader for a path: it is not for a folder of people."""
    return not path.is_dir() or bool(_rfw_lists(path) or cfp.find_split(path))


def read_pair_list(file: Path) -> PairList:
    """Read a pair list, whose layout is detected from its first rows, or CFP's or RFW's folder."""
    if lists := _rfw_lists(file):
        return _rfw(lists)
    if file.is_dir():
        if not (split := cfp.find_split(file)):
            raise InputError(
                f"{file}: is a folder, and holds no pairs as CFP's or RFW's does. Give a pair list or a "
                ".bin. To draw pairs from a folder of people, run `svface align` on it, and then "
                "`svface pack ALIGNED pairs.bin`."
            )
        log.info("%s: the pairs are those of CFP-%s.", file, split.name)
        return _gather(file, cfp.cfp_pairs(split), (split.parent.parent / cfp.IMAGES).resolve())
    # A title can look like a row of another layout, so the layouts are tried in the order of their certainty.
    head, rows = peek(Table.read(file, split=split_pair_row, remedy=NOT_TEXT).rows, MAX_TITLE_ROWS + 1)
    for starts, read in (_names_an_image, _by_paths), (_is_count, _counted_lfw), (_lfw_pair, _plain_lfw):
        if (start := next((at for at, row in enumerate(head) if starts(row)), None)) is not None:
            return read(file, Table(head[:start], itertools.islice(rows, start, None)))
    raise InputError(
        f"{file}, line {head[0].line if head else 1}: this is not the start of a pair list. Give rows "
        "`a.jpg b.jpg label`, LFW's `name i j` and `name1 i name2 j`, or two rows `image.jpg label` per pair."
    )


def _names_an_image(row: Row) -> bool:
    return bool(IMAGE_NAME.search(" ".join(row.cells)))


def _is_count(row: Row) -> bool:
    """Return whether a row can be the first of LFW's, with the numbers of folds and pairs."""
    cells = filled(row).cells
    return len(cells) <= 2 and None not in map(whole_number, cells)


def _by_paths(file: Path, table: Table) -> PairList:
    (first,), rows = peek(table.rows, 1)
    if sum(map(is_photo_name, first.cells)) < 2:
        return _gather(file, _two_lines_per_pair(file, list(map(filled, rows))), file.parent, stratify=True)
    _name_doubtful_titles(file, table.titles)
    return _gather(file, table_pairs(file, table.titles, rows), file.parent)


def _plain_lfw(file: Path, table: Table) -> PairList:
    _name_doubtful_titles(file, table.titles)
    return _gather(file, _lfw_pairs(file, table.rows), _lfw_folder(file))


def _gather(
    file: Path, pairs: Iterable[Pair], folder: Path, *, stratify: bool = False, folds: int | None = None
) -> PairList:
    """Collect pairs and give them folds. With `stratify`, fold k is the k-th part of each kind of pair."""
    images, same, stated, known = list[Mention](), [], [], dict[str, Mention]()
    for pair in pairs:
        images += (known.setdefault(image.path, image) for image in pair[:2])
        same.append(pair.same)
        stated.append(pair.fold)
    names = sorted(set(stated), key=lambda name: (len(name), name))
    if len(names) > 1:
        number = {name: at for at, name in enumerate(names)}
        return PairList(images, same, len(names), np.array([number[name] for name in stated]), False, folder)
    kinds, fold_of = np.array(same, bool), consecutive_folds(len(same))
    how = "its consecutive tenths"
    if stratify or one_sided_folds(kinds, fold_of):
        fold_of = balanced_folds(kinds, folds or FOLDS)
        how = "each a tenth of its genuine pairs with a tenth of its impostor pairs"
    if not folds:
        log.info("%s: states no folds, so ten are assumed: %s.", file, how)
    return PairList(images, same, folds or FOLDS, fold_of, not folds, folder)


def _rfw_lists(folder: Path) -> list[Path]:
    return sorted([*folder.glob("txts/*/*_pairs.txt"), *folder.glob("test/txts/*/*_pairs.txt")])


def _rfw(files: list[Path]) -> PairList:
    """Join the lists of RFW's groups into one, whose fold k is fold k of each."""
    groups, lists = [file.parent.name for file in files], list(map(read_pair_list, files))
    images = [
        Mention(f"{group}/{image.path}", image.line, group)
        for group, listed in zip(groups, lists, strict=True)
        for image in listed.images
    ]
    same, fold_of = [each for listed in lists for each in listed.same], [listed.fold_of for listed in lists]
    folds, assumed = max(listed.folds for listed in lists), any(listed.folds_assumed for listed in lists)
    return PairList(images, same, folds, np.concatenate(fold_of), assumed, files[0].parents[2] / "data")


def _name_doubtful_titles(file: Path, titles: list[Row]) -> None:
    """Warn of a title that may be a corrupt first pair, which would otherwise go unnoticed."""
    for row in map(filled, titles):
        if len(row.cells) > 2 and any(whole_number(cell) is not None for cell in row.cells):
            log.warning(
                "%s, line %d: %r is taken for a title, not a pair.", file, row.line, " ".join(row.cells)
            )


def _counted_lfw(file: Path, table: Table) -> PairList:
    header = filled(next(table.rows))
    pairs = list(_lfw_pairs(file, table.rows))
    genuine = sum(pair.same for pair in pairs)
    # LFW's development lists state no folds: they have all genuine pairs, then all impostors.
    folds, size = [1, *(whole_number(cell) or 0 for cell in header.cells)][-2:]
    if not genuine == len(pairs) - genuine == folds * size:
        raise InputError(
            f"{file}, line {header.line}: announces {folds * size} pairs of each kind, but {genuine} "
            f"genuine and {len(pairs) - genuine} impostor pairs follow. Restore the list or correct the line."
        )
    return _gather(file, pairs, _lfw_folder(file), stratify=True, folds=folds if folds > 1 and size else None)


def _lfw_folder(file: Path) -> Path:
    """Return a list's folder of images: its own, or for RFW's txts/GROUP that of data/GROUP."""
    group = file.absolute().parent
    images = group.parent.parent / "data" / group.name
    return images if group.parent.name == "txts" and images.is_dir() else file.parent


def _lfw_pairs(file: Path, rows: Iterable[Row]) -> Iterator[Pair]:
    for row in rows:
        if not (pair := _lfw_pair(row)):
            raise bad_row(file, filled(row), "`name i j` for one person or `name1 i name2 j` for two")
        yield pair


def _lfw_pair(row: Row) -> Pair | None:
    match filled(row).cells:
        case [name, i, j]:
            other = name
        case [name, i, other, j] if other != name:
            pass
        case _:
            return None
    numbers = whole_number(i), whole_number(j)
    if None in numbers:
        return None
    first, second = (f"{who}/{who}_{n:04d}.jpg" for who, n in zip((name, other), numbers, strict=True))
    return Pair(Mention(first, row.line), Mention(second, row.line), name == other)


def _two_lines_per_pair(file: Path, rows: list[Row]) -> Iterator[Pair]:
    images, labels = [], []
    for row in rows:
        *words, last = row.cells
        if not words or (label := whole_number(last)) is None:
            raise bad_row(
                file,
                row,
                "`a.jpg b.jpg label` for a pair, or `image.jpg label` for half of one, with 0 for two people",
            )
        images.append(Mention(" ".join(words).replace("\\", "/"), row.line))
        labels.append(label)
    for at in range(0, len(rows) - 1, 2):
        if bool(labels[at]) != bool(labels[at + 1]):
            raise bad_row(
                file, rows[at + 1], f"label {labels[at]}, as in the row before, since two rows make a pair"
            )
        yield Pair(images[at], images[at + 1], labels[at] != 0)
    if len(rows) % 2:
        raise InputError(
            f"{file}, line {rows[-1].line}: has no partner. Two rows make a pair: add the other."
        )
