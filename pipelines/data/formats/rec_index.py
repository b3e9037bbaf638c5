"""Indexing a .rec file at the speed of its storage: whole windows of records at a time."""

import re
import warnings
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ...runtime.errors import InputError
from ...runtime.outages import StorageUnavailable
from ...runtime.progress import progress, tracked, working
from ...runtime.rows import Table, bad_row
from ..photos.images import MAX_BYTES, CorruptImage
from .index import Index, dense_labels, make_index, make_rows
from .recordio import FIRST, HEADER, LENGTH_BITS, MAGIC, PART, parse_record

WINDOW = 8 << 20
USUAL_RECORD = 1 << 16  # bytes at most
RECORD_ROW = re.compile(r"-?\d|\S+ \d+( |$)")  # also a corrupt one, which is not to be taken for a title
KEY_AND_OFFSET = re.compile(r"[0-9]{1,18}\s+[0-9]{1,18}")
IDX_REMEDY = "Correct the file, or delete it: svface finds the records without it."
# A size of 0 marks a record whose framing is corrupt.
RECORD_INFO = np.dtype([("size", "<u4"), ("label", "<f4"), ("checksum", "<u4"), ("is_metadata", "?")])


def index_recordio(rec: Path) -> Index:
    idx, file_size = rec.with_suffix(".idx"), rec.stat().st_size
    if has_idx := idx.exists():
        keys, offsets = _read_idx(idx)
    else:
        with progress(f"Scanning {rec.name} (MiB)", file_size >> 20) as advance:
            offsets = _find_records(rec, file_size, advance)
        keys = np.arange(len(offsets))
    with progress(f"Indexing {rec.name}", len(offsets)) as advance:
        info = _record_info(rec, file_size, offsets, advance)
    return _assemble_index(keys, offsets, info, file_size, idx if has_idx else None)


def index_parts(parts: Sequence[Path], name: str) -> Index:
    """Return the index of .rec files that are read as one, end to end."""
    found, start = [], 0
    for part in tracked(parts, f"Indexing {name} (parts)", len(parts)):
        size = part.stat().st_size
        own = _find_records(part, size, lambda _: None)
        found.append((start + own, _record_info(part, size, own, lambda _: None)))
        start += size
    offsets, info = map(np.concatenate, zip(*found, strict=True))
    return _assemble_index(np.arange(len(offsets)), offsets, info, start, None)


def _assemble_index(
    keys: np.ndarray, offsets: np.ndarray, info: np.ndarray, file_size: int, idx: Path | None
) -> Index:
    notes = []
    unlisted = file_size - int(info["size"].sum())
    if unlisted > 0 and info["size"].all():
        notes.append(
            f"{unlisted:,} bytes belong to no record of {idx.name}. If that is not meant, delete {idx.name}"
            if idx
            else f"{unlisted:,} bytes are corrupt, and the records in them are lost"
        )

    is_image = ~info["is_metadata"]
    keys, offsets, info = keys[is_image], offsets[is_image], info[is_image]
    identities, labels = dense_labels(info["label"], (info["size"] > 0) & _is_class(info["label"]))
    rows = make_rows(offsets, info["size"], labels)
    return make_index(rows, keys, identities.astype(np.int64), info["checksum"], notes)


def _is_class(labels: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (labels >= 0) & (labels < 2.0**63) & (labels == np.floor(labels))


@working("Reading the .idx")
def _read_idx(idx: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys and offsets of an .idx file, in the order of the keys."""
    try:  # a program's own file, which can have a hundred million rows
        with warnings.catch_warnings(action="ignore"):  # an empty file is reported below
            table = np.loadtxt(idx, np.int64, encoding="utf-8-sig", ndmin=2, comments=None)
        if table.shape[1] != 2 or table.min() < 0:
            raise ValueError
    except ValueError:
        table = _read_idx_rows(idx)
    for name, column in zip(("key", "offset"), table.T, strict=True):
        ordered = np.sort(column)
        if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            raise InputError(f"{idx}: the {name} {repeated[0]} is listed twice. {IDX_REMEDY}")
    keys, offsets = table[np.argsort(table[:, 0], kind="stable")].T
    return keys, offsets


def _read_idx_rows(idx: Path) -> np.ndarray:
    """Read an .idx that was edited or saved from a spreadsheet, which NumPy cannot parse."""
    values = array("q")
    table = Table.read(idx, lambda row: not RECORD_ROW.match(" ".join(row.cells)), remedy=IDX_REMEDY)
    for row in table.rows:
        if not KEY_AND_OFFSET.fullmatch(text := " ".join(row.cells)):
            raise InputError(f"{bad_row(idx, row, 'a key and an offset')} {IDX_REMEDY}")
        values.extend(map(int, text.split()))
    if not values:
        raise InputError(f"{idx}: it lists no record. {IDX_REMEDY}")
    return np.asarray(values).reshape(-1, 2)


def _find_records(rec: Path, file_size: int, advance: Callable[[int], None]) -> np.ndarray:
    """Return every record's offset, also after a corrupt one: the format keeps the magic out of payloads."""
    found = [np.empty(0, np.int64)]
    for start in range(0, file_size, WINDOW):
        words = _words(_read(rec, start, min(start + WINDOW + 4, file_size)))
        parts = np.flatnonzero(words[:-1] == MAGIC)
        found.append(start + 4 * parts[words[parts + 1] >> LENGTH_BITS <= FIRST])
        advance(len(words) >> 18)
    return np.concatenate(found)


def _record_info(
    rec: Path, file_size: int, offsets: np.ndarray, advance: Callable[[int], None]
) -> np.ndarray:
    info = np.zeros(len(offsets), RECORD_INFO)
    for members in _windows(offsets, file_size):
        start, last = offsets[members[[0, -1]]].tolist()
        own = offsets[members] - start
        for reach in USUAL_RECORD, MAX_BYTES:
            data = _read(rec, start, min(last + reach, file_size))
            info[members] = found = _window_info(data, own)
            if not (_words(data)[own[found["size"] == 0] // 4] == MAGIC).any():  # none may run on past `data`
                break
        advance(len(members))
    return info


def _windows(offsets: np.ndarray, file_size: int) -> Iterator[np.ndarray]:
    """Yield groups of records that lie close together, in file order. Impossible offsets are left out."""
    members = np.flatnonzero((offsets % 4 == 0) & (offsets <= file_size - PART.size - HEADER.size))
    members = members[np.argsort(offsets[members], kind="stable")]
    if len(members):
        yield from np.split(members, np.flatnonzero(np.diff(offsets[members] // WINDOW)) + 1)


def _window_info(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    words, at = _words(data), offsets // 4
    length, extra_labels = words[at + 1].astype(np.int64), words[at + 2].astype(np.int64)
    image_size = length - HEADER.size - 4 * extra_labels
    size = PART.size + length + -length % 4
    # The kind shares a word with the length, so a record in parts fails the limit too.
    is_plain = (words[at] == MAGIC) & (size <= MAX_BYTES) & (image_size >= 0) & (offsets + size <= len(data))

    info = np.zeros(len(at), RECORD_INFO)
    info["size"] = np.where(is_plain, size, 0)
    info["label"] = words.view("<f4")[at + np.where(is_plain & (extra_labels > 0), 8, 3)]
    info["is_metadata"] = is_plain & (extra_labels > 0) & (image_size == 0)
    for row in np.flatnonzero(~is_plain):
        try:
            label, image, stored_size = parse_record(data[offsets[row] :].data)
        except CorruptImage:
            continue
        info[row] = stored_size, label, 0, image is None

    # The sum of a record's words sees any changed byte, and costs no more than reading them.
    ends = np.clip(at + info["size"] // 4, at + 1, len(words))
    edges = np.stack([at, np.minimum(ends, len(words) - 1)], axis=1).ravel()
    sums = np.add.reduceat(words[: edges.max() + 1], edges, dtype=np.uint32)[::2]
    sums[ends == len(words)] += words[-1]  # reduceat takes no edge past the last word
    info["checksum"] = sums
    return info


def _read(rec: Path, start: int, stop: int) -> np.ndarray:
    """Read a range of a file. It is not mapped, since an outage would then end the process with SIGBUS."""
    data = np.empty(stop - start, np.uint8)
    with rec.open("rb") as file:
        file.seek(start)
        if file.readinto(data.data) < len(data):
            raise StorageUnavailable(f"{rec}: has become shorter while it was being indexed")
    return data


def _words(data: np.ndarray) -> np.ndarray:
    return data[: len(data) // 4 * 4].view("<u4")
