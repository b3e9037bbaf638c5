"""Opening a training set: which format a path holds. Each format implements `Source` in a file of its own."""

import os
from pathlib import Path

from ...runtime.errors import InputError
from .aligned import AlignedSet, is_aligned_set
from .folder import PeopleFolder
from .index import MISSING, file_stamp
from .interface import Absent, Reading, Source
from .record_file import RecordFile


def open_source(path: Path, reading: Reading) -> Source:
    path = path.absolute()
    kinds = "Give a folder with train.rec, a .rec file, or a folder with one folder of images per identity."
    source: Source
    if file_stamp(path / "train.rec") != MISSING or os.path.lexists(path / "train.rec"):
        source = RecordFile(path / "train.rec")
    elif is_aligned_set(path):
        source = AlignedSet(path)
    elif os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises under a folder that may not be entered)
        source = PeopleFolder(path, reading)
    elif file_stamp(path) == MISSING:
        raise Absent(f"{path}: does not exist, or you may not read it. {kinds}")
    elif path.suffix.lower() == ".rec":
        source = RecordFile(path)
    else:
        raise InputError(f"{path}: is not a data set. {kinds}")
    if not len(source.index.rows):
        hint = f" ({notes[0]})" if (notes := source.notes()) else ""
        raise Absent(f"{source.path}: holds no image of any identity{hint}. {kinds}")
    return source
