"""The MXNet RecordIO format: one record's bytes, and writing a set."""

import json
import re
import struct
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from ...runtime.errors import InputError
from ...runtime.files import atomic, require_unused
from ...runtime.permissions import Sources
from ...runtime.stored import read_stored
from ..photos.images import MAX_BYTES, CorruptImage, check_header

MAGIC = 0xCED7230A
MAGIC_BYTES = struct.pack("<I", MAGIC)
PART = struct.Struct("<II")  # magic; kind and length
HEADER = struct.Struct("<IfQQ")  # count of extra labels, label, id, id2
WHOLE, FIRST, MIDDLE, LAST = range(4)
LENGTH_BITS = 29
LENGTH_MASK = (1 << LENGTH_BITS) - 1
MAX_LABEL = 1 << 24  # float32 holds every integer up to here
RECORDS, INDEX = "train.rec", "train.idx"
NAMES_FILE, NAMES_VERSION = "identities.json", 1
ONLY_NUMBERS = re.compile(rb'\{"version": 1, "names": \[(?:"\d*"(?:, )?)*+\]\}')


def parse_record(data: bytes | memoryview) -> tuple[float, bytes | None, int]:
    """Return the label, the image (None for metadata) and the stored size of the first record in `data`."""
    parts: list[bytes | memoryview] = []
    at, kind = 0, FIRST
    while kind in (FIRST, MIDDLE):
        if at + PART.size > len(data):
            raise CorruptImage("the file ends before the record does")
        magic, word = PART.unpack_from(data, at)
        kind, length = word >> LENGTH_BITS, word & LENGTH_MASK
        if magic != MAGIC or kind not in ((MIDDLE, LAST) if parts else (WHOLE, FIRST)):
            raise CorruptImage("no valid record starts here")
        at += PART.size + length
        if at > MAX_BYTES:
            raise CorruptImage(f"the record is over the limit of {MAX_BYTES >> 20} MiB")
        if at > len(data):
            raise CorruptImage("the file ends before the record does")
        parts.append(data[at - length : at])
        at += -length % 4

    record = MAGIC_BYTES.join(parts)
    extra_labels, label, _, _ = HEADER.unpack_from(record.ljust(HEADER.size))
    image_start = HEADER.size + 4 * extra_labels
    if image_start > len(record):
        raise CorruptImage("the record's header is corrupt")
    if extra_labels:
        (label,) = struct.unpack_from("<f", record, HEADER.size)
    is_metadata = extra_labels and image_start == len(record)
    return label, None if is_metadata else record[image_start:], at


def frame(record: bytes) -> bytes:
    """Return a record as it is stored: cut into parts wherever the magic stands at a multiple of four."""
    parts, start, at = [], 0, -1
    while (at := record.find(MAGIC_BYTES, at + 1)) >= 0:
        if at % 4 == 0:
            parts.append(record[start:at])
            start = at + 4
    parts.append(record[start:])
    kinds = [WHOLE] if len(parts) == 1 else [FIRST, *[MIDDLE] * (len(parts) - 2), LAST]
    return b"".join(
        PART.pack(MAGIC, kind << LENGTH_BITS | len(part)) + part + bytes(-len(part) % 4)
        for kind, part in zip(kinds, parts, strict=True)
    )


def write_recordio(
    out: Path,
    records: Iterable[tuple[int, bytes]],
    names: Collection[str] = (),
    add_files: Callable[[Path], None] = lambda folder: None,
    sources: Sources = (),
) -> int:
    """Write (label, image file) pairs to a new folder, atomically, and return their count.

    `names`, in the order of the labels, are kept for `data.exclude`. They are read last, so they may grow
    as records are yielded.
    `add_files` is given the folder just before it appears. It is no more open than `sources`.
    """
    require_unused(out)
    with atomic(out, sources) as draft:
        draft.mkdir()
        count = classes = offset = 0
        with (draft / RECORDS).open("wb") as rec, (draft / INDEX).open("w") as idx:
            for label, image in records:
                if not 0 <= label <= MAX_LABEL:
                    raise InputError(
                        f"{out}: RecordIO holds labels from 0 to {MAX_LABEL:,}, not {label:,}. "
                        "Write several sets and list them all in data.train."
                    )
                if not count:
                    height, width = check_header(image)
                # No metadata records: arcface_torch then takes every key, and so does DALI's own reader.
                idx.write(f"{count}\t{offset}\n")
                offset += rec.write(frame(HEADER.pack(0, label, count, 0) + image))
                count, classes = count + 1, max(classes, label + 1)
        if not count:
            raise InputError(f"{out}: there is no image to write. Give at least one.")
        (draft / "property").write_text(f"{classes},{height},{width}\n")
        if names:
            write_names(draft / NAMES_FILE, names)
        add_files(draft)
    return count


def write_names(path: Path, names: Iterable[str]) -> None:
    """Store each label's name, one at a time, since there can be millions."""
    with path.open("w") as file:
        file.write(f'{{"version": {NAMES_VERSION}, "names": [')
        file.writelines(", " * (label > 0) + json.dumps(name) for label, name in enumerate(names))
        file.write("]}")


def read_names(path: Path) -> list[str]:
    """Return the name of each label, as `write_names` stored them."""
    names = read_stored(
        path, "name list", NAMES_VERSION, lambda fields: [*fields["names"]], "Pack the set again."
    )
    return list(map(str, names))


def holds_only_numbers(path: Path) -> bool:
    """Return whether all that `write_names` stored are numbers. Parsing them would make a string of each."""
    with suppress(OSError):  # `read_names` explains it
        return bool(ONLY_NUMBERS.fullmatch(path.read_bytes()))
    return False
