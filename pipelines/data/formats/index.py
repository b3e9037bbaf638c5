"""A set's index: a few arrays, built once, cached and memory-mapped."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from ...runtime.errors import InputError
from ...runtime.expiry import remove_old
from ...runtime.files import atomic, drafts_of
from ...runtime.hardware.machine import cache_folder

log = logging.getLogger(__name__)

VERSION = 2
# An offset has 48 bits, for files of up to 256 TiB.
ROW = np.dtype([("low", "<u4"), ("high", "<u2"), ("size", "<u4"), ("label", "<i4")])


class Index(NamedTuple):
    rows: np.ndarray
    """One `ROW` per image: where to find it, and its class from 0, or -1 if it is known to be corrupt."""
    keys: np.ndarray
    """RecordIO: each row's key. Tars: its fault. Folders: all paths as bytes, which the rows point into."""
    identities: np.ndarray
    """Each class's label as it is stored, or its name as bytes."""
    digest: np.ndarray
    """SHA-256 over the contents. Checkpoints store it, so the way it is computed must never change."""
    notes: np.ndarray
    """Problems that belong to no single record, as text."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a cached index as its path, so that another process maps it itself."""
        file = getattr(self.rows.base, "filename", None)
        return (
            (_memory_map, (Path(file).parent,)) if file and os.access(file, os.R_OK) else (Index, tuple(self))
        )


def make_rows(offsets: np.ndarray, sizes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    rows = np.empty(len(offsets), ROW)
    rows["high"], rows["low"] = np.divmod(np.minimum(offsets, (1 << 48) - 1), 1 << 32)
    rows["size"], rows["label"] = sizes, labels
    return rows


def offsets_of(rows: np.ndarray) -> np.ndarray:
    return rows["high"].astype(np.int64) << 32 | rows["low"]


def dense_labels(stored: np.ndarray, is_valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct valid labels, and each record's place among them, or -1 if it is not valid."""
    identities = np.unique(stored[is_valid])
    return identities, np.where(is_valid, np.searchsorted(identities, stored), -1)


def make_index(
    rows: np.ndarray, keys: np.ndarray, identities: np.ndarray, checksums: np.ndarray, notes: list[str]
) -> Index:
    digest = hashlib.sha256()
    for part in rows["label"], checksums, identities:
        digest.update(np.ascontiguousarray(part, part.dtype.newbyteorder("<")).data)
    return Index(rows, keys, identities, np.frombuffer(digest.digest(), np.uint8), np.array(notes, str))


def cached_index(source: Path, stamp: bytes, build: Callable[[], Index]) -> Index:
    """Return the index of `source` in the state `stamp`. One process builds it while the others wait."""
    parent = cache_folder() / f"index-v{VERSION}" / short_hash(os.fsencode(source.resolve()))
    folder = parent / short_hash(stamp)
    if index := _load(folder):
        with suppress(OSError):
            os.utime(folder)
        return index
    try:
        parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock")).acquire()
    except (OSError, NotImplementedError) as error:
        _warn_uncached(source, error)
        return build()
    with lock:
        if index := _load(folder):
            return index
        index = build()
        try:
            _remove_stale(folder)
            with atomic(folder) as draft:
                draft.mkdir()
                for name, array in index._asdict().items():
                    np.save(draft / f"{name}.npy", array)
        except InputError as error:
            _warn_uncached(source, error.__cause__)
        return _load(folder) or index


def _remove_stale(folder: Path) -> None:
    """Remove a damaged index and old ones. Recent ones stay, since a running job may map one."""
    for path in folder, *drafts_of(folder):
        shutil.rmtree(path, ignore_errors=True)
    remove_old(folder.parent.glob("*/"))


def _load(folder: Path) -> Index | None:
    with suppress(OSError, ValueError, EOFError):
        return _memory_map(folder)
    return None


def _memory_map(folder: Path) -> Index:
    return Index(*(np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in Index._fields))


def short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _warn_uncached(source: Path, cause: BaseException | None) -> None:
    log.warning(
        "%s: its index cannot be cached (%s), so each start builds it again. "
        "Set XDG_CACHE_HOME to a folder that you may write.",
        source,
        cause,
    )
