"""The protocol folder of Celebrities in Frontal-Profile, whose pairs are row numbers in two image lists."""

from collections.abc import Iterator
from pathlib import Path

from ...data.photos.image_lists import is_no_photo_row, photo_rows, split_at_photo
from ...metrics.verification import FOLDS
from ...runtime.errors import InputError
from ...runtime.rows import Table, bad_row, whole_number
from .pair_tables import Mention, Pair

IMAGES = "../Data/Images/"  # from the protocol folder, as its lists start their paths


def find_split(folder: Path) -> Path | None:
    """Return the folder of the ten folds. One above Split/FF and Split/FP stands for FP, the usual one."""
    folder = folder.resolve()
    for split in (folder, *(folder / below / "FP" for below in ("", "Split", "Protocol/Split"))):
        if split.name in ("FF", "FP") and split.parent.name == "Split" and split.is_dir():
            return split
    return None


def cfp_pairs(split: Path) -> Iterator[Pair]:
    lists = [split.parent.parent / f"Pair_list_{pose}.txt" for pose in split.name]
    first, second = map(_numbered_images, lists)
    for fold in range(1, FOLDS + 1):
        for name, same in (("same.txt", True), ("diff.txt", False)):
            file = split / f"{fold:02}" / name
            rows = list(Table.read(file, lambda row: not any(map(whole_number, row.cells))).rows)
            if not rows:
                raise InputError(f"{file}: lists no pair. Copy it again.")
            for row in rows:
                match list(map(whole_number, row.cells)):
                    case [int(i), int(j)] if i in first and j in second:
                        yield Pair(first[i], second[j], same, str(fold))
                    case _:
                        raise bad_row(file, row, f"`i,j`, with i in {lists[0].name} and j in {lists[1].name}")


def _numbered_images(file: Path) -> dict[int | None, Mention]:
    photos = photo_rows(file, Table.read(file, is_no_photo_row, split_at_photo))
    return {
        whole_number(each.row.cells[0]): Mention(each.path.removeprefix(IMAGES), each.row.line)
        for each in photos
    }
