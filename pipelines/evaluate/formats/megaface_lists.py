"""The lists of MegaFace and of protocols like it: probes with their people, distractors, and noise."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...data.dataset import log_notes
from ...data.photos.image_lists import read_image_list, split_keeping_spaces
from ...data.photos.images import is_photo_name
from ...data.photos.listing import each_once, without_nobody
from ...data.photos.names import plain_path, tail
from ...runtime.errors import InputError
from ...runtime.rows import Table, trimmed


def read_labelled(file: Path, folder: Path | None = None) -> tuple[list[str], np.ndarray]:
    """Return the paths of a list that has a genuine pair, and their people as numbers."""
    listed = without_nobody(each_once(file, folder or file.parent, read_image_list(file, folder)))
    log_notes(file, listed.notes)
    if len(listed.people) == len(listed):
        first = f"gave {listed.name(0)} of the person {listed.person(0)}" if listed else "has no person"
        raise InputError(
            f"{file}: has no two images of one person, so there is no genuine pair. Its first row {first}. "
            "Add images, or correct its columns."
        )
    if len(listed.people) == 1:
        raise InputError(
            f"{file}: all its images are of one person, {listed.people[0]!r}. Check its columns."
        )
    return list(map(listed.name, range(len(listed)))), listed.labels.astype(np.int64)


def read_distractors(file: Path, folder: Path | None = None) -> list[str]:
    return list(dict.fromkeys(row.path for row in read_image_list(file, folder, people=False)))


def read_noise(file: Path, names: Sequence[str], depth: int) -> tuple[np.ndarray, int]:
    """Return which of `names` the list has, by their last `depth` parts, and its number of entries."""
    tails = [tail(name, depth) for name in names]
    with_marks = {each for each in tails if "," in each or ";" in each}

    def split(line: str) -> list[str]:
        whole = trimmed(line)
        return [whole] if tail(plain_path(whole), depth) in with_marks else split_keeping_spaces(line)

    paths = (
        list(filter(is_photo_name, cells)) or cells[:2] for _, cells in Table.read(file, split=split).rows
    )
    entries = {tail(plain_path(each[-1]), depth) for each in paths}
    return np.array([each in entries for each in tails]), len(entries)
