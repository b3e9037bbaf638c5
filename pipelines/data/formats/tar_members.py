"""The files of a tar archive, in one pass.

`tarfile` keeps an object for each member, and ends in silence at a corrupt header.
A set has tens of millions of members, and must lose no more than the damaged ones.
"""

import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

BLOCK = 512
NAME, SIZE, CHECKSUM, KIND, FORMAT, PREFIX = (
    slice(0, 100), slice(124, 136), slice(148, 156), slice(156, 157), slice(257, 263), slice(345, 500)
)  # fmt: skip
FILES, LINKS, PAX, GNU_NAME = (b"0", b"\0", b"7"), (b"1", b"2"), b"x", b"L"
PAX_PATH = re.compile(rb"(?:^|\n)[0-9]+ path=([^\n]*)")
MAX_EXTENSION = 1 << 20
MAX_NAME = 4096  # as of a path in Linux. Names are kept, and a small gzip can hold many huge ones
SKIPPED_AT_ONCE = 1 << 20
MAX_PADDING = 21 * BLOCK  # two empty blocks end an archive, and tar fills its last record of twenty


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    data: bytes
    """The contents. They are shorter than `size` if the archive is cut, or the member is over the limit."""
    is_link: bool


def members(read: Callable[[int], bytes], limit: int, note: Callable[[str], None]) -> Iterator[Member]:
    """Yield an archive's files and links. `note` is told of damage that belongs to no member."""
    offset, corrupt, zeros, most_zeros, long_name = 0, 0, 0, 0, b""
    while len(header := read(BLOCK)) == BLOCK:
        offset += BLOCK
        if (size := _size(header)) < 0:
            zeros, long_name = (zeros + BLOCK if header.count(0) == BLOCK else 0), b""
            corrupt, most_zeros = corrupt + BLOCK * (not zeros), max(most_zeros, zeros)
            continue
        kind, zeros = header[KIND], 0
        size, start = size * (kind not in LINKS), offset
        data = read(size) if size <= (MAX_EXTENSION if kind in (PAX, GNU_NAME) else limit) else b""
        offset += size + -size % BLOCK
        for left in range(offset - start - len(data), 0, -SKIPPED_AT_ONCE):
            if not read(min(left, SKIPPED_AT_ONCE)):
                break
        if kind == GNU_NAME:
            long_name = data.rstrip(b"\0")
        elif kind == PAX:
            long_name = path[1] if (path := PAX_PATH.search(data)) else long_name
        else:
            if kind in FILES or kind in LINKS:
                yield Member(
                    os.fsdecode(long_name[-MAX_NAME:]) or name_in(header), start, size, data, kind in LINKS
                )
            long_name = b""
    if most_zeros > MAX_PADDING:
        note(f"has {most_zeros:,} zero bytes in a row, as an unfinished download has. Samples there are lost")
    if corrupt:
        note(f"{corrupt:,} bytes are corrupt or no tar, and the samples in them are lost")
    elif not zeros:
        note("is cut short, and the samples after the cut are lost")


def name_in(header: bytes) -> str:
    name = header[NAME].partition(b"\0")[0]
    if header[FORMAT] == b"ustar\0" and header[PREFIX.start]:
        name = header[PREFIX].partition(b"\0")[0] + b"/" + name
    return os.fsdecode(name)


def _size(header: bytes) -> int:
    """Return the size that a header states, or -1 if the block is no valid header."""
    try:
        size, checksum = int(header[SIZE].strip(b"\0 ") or b"0", 8), int(header[CHECKSUM].strip(b"\0 "), 8)
    except ValueError:
        return -1
    # Adler-32's low half is one more than the bytes' sum, and much quicker than `sum`.
    total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(header[CHECKSUM]) + 8 * ord(" ")
    return size if (total - checksum) % 65521 == 0 else -1
