"""Opening a training set: which format a path holds. Each format implements `Source` in a file of its own."""

import os
import shlex
from pathlib import Path

from ...runtime.errors import InputError
from ...runtime.swap import finish_swap
from ..photos.folders import is_aligned_set
from ..photos.image_set import MISSING, file_stamp
from ..photos.images import is_photo_file
from ..photos.reading import Reading
from .aligned import AlignedSet
from .folder import FileSet
from .interface import Absent, Source
from .record_file import RecordFile
from .recordio import MAX_LABEL, RECORDS
from .shards import Shards, find_shards, holds_shards, is_gzipped
from .tar_set import TarSet

CLEANING = ".cleaning"  # the workspace of `svface clean`


def open_source(path: Path, reading: Reading) -> Source:
    path = path.absolute()
    _finish_swap(path)
    kinds = (
        "Give one folder of images per identity, a list of paths, RecordIO (train.rec) or WebDataset tars."
    )
    source: Source
    if _has_train_rec(path):
        source = RecordFile(path / RECORDS)
    elif os.path.lexists(path / CLEANING):
        raise InputError(f"{path}: its cleaning has not finished. Run the same `svface clean` again.")
    elif is_aligned_set(path):
        source = AlignedSet(path)
    elif shards := shards_at(path):
        source = _open_tars(shards, reading)
    elif os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises under a folder that may not be entered)
        source = FileSet(path, reading)
    elif file_stamp(path) == MISSING:
        raise Absent(f"{path}: {why_missing(path)}. {kinds}")
    elif path.suffix.lower() == ".rec":
        source = RecordFile(path)
    elif not is_list(path):
        raise InputError(f"{path}: is not a data set. {kinds}")
    elif reading.images and holds_records(reading.images):
        raise InputError(
            f"{path}: names records of {reading.images}. Run `svface pack` on it, and give that."
        )
    else:
        source = FileSet(path, reading)
    if source.has_stored_labels and not (reading.unlabelled or reading.as_first_release):
        _refuse_rounded_labels(source)
    if not len(source.index.rows):
        hint = f" ({notes[0]})" if (notes := source.notes()) else ""
        raise Absent(f"{source.path}: holds no image of any identity{hint}. {kinds}")
    return source


def why_missing(path: Path) -> str:
    """Return why a path leads to no file or folder, to follow the path and a colon."""
    try:
        path.stat()
    except FileNotFoundError:
        return "is a link that leads nowhere" if path.is_symlink() else "does not exist"
    except OSError as error:
        return f"cannot be reached ({error.strerror})"
    return "is not a regular file"


def holds_records(path: Path) -> bool:
    """Whether a path is a set of packed records, and not a folder of image files."""
    _finish_swap(path)
    is_rec_file = path.suffix.lower() == ".rec" and not os.path.isdir(path)  # noqa: PTH112 (Path's can raise)
    is_marked = any(os.path.lexists(path / name) for name in (RECORDS, CLEANING))
    return is_rec_file or is_marked or is_aligned_set(path) or holds_shards(path)


def is_list(path: Path) -> bool:
    """Whether a path can only be a list of images."""
    is_file = os.path.isfile(path) and path.suffix.lower() != ".bin"  # noqa: PTH113 (Path's can raise)
    return is_file and not holds_records(path) and not is_photo_file(path)


def shards_at(path: Path) -> Shards | None:
    is_other = _has_train_rec(path) or is_aligned_set(path)
    return find_shards(path) if not is_other and holds_shards(path) else None


def _finish_swap(path: Path) -> None:
    finish_swap(path.parent if path.name == RECORDS else path)


def _refuse_rounded_labels(source: Source) -> None:
    """Refuse RecordIO labels that a float32 cannot tell apart. One alone is a corrupt record."""
    first = int(source.index.identities.searchsorted(MAX_LABEL, "right"))
    if first < len(source.index.identities) and (count := (source.index.rows["label"] >= first).sum()) > 1:
        raise InputError(
            f"{source.path}: {count:,} of its labels are past {MAX_LABEL:,} (2^24), where RecordIO's float32 "
            "has rounded them, so that several people share one. Pack the images again, numbered from 0."
        )


def _has_train_rec(path: Path) -> bool:
    return file_stamp(path / RECORDS) != MISSING or os.path.lexists(path / RECORDS)


def _open_tars(shards: Shards, reading: Reading) -> TarSet:
    if shards.are_parquet or any(map(is_gzipped, shards.files)):
        kind, also = ("Parquet", "") if shards.are_parquet else ("gzipped", ", or gunzip the shards")
        raise InputError(
            f"{shards.path}: is {kind}, which cannot be read in a shuffled order. "
            f"Run `svface pack {shlex.quote(str(shards.path))} OUT` and give OUT{also}."
        )
    return TarSet(shards, reading.patience)
