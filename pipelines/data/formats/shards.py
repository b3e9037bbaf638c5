"""Which files make up a set that is published in shards: WebDataset tars, or Parquet."""

import fnmatch
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...runtime.errors import InputError
from ..photos.folders import is_folder, visible_entries, walk
from ..photos.images import is_photo_name
from .interface import Absent, unreadable

ENDING = re.compile(r"\.(tar|tar\.gz|tgz|parquet)$", re.IGNORECASE)
BRACES = re.compile(r"\{([0-9]{1,9})\.\.([0-9]{1,9})\}")
NUMBERED = re.compile(r"([0-9]{1,9})(?:-of-([0-9]{1,9})(?:-[0-9a-f]+)?)?$")
MAX_SHARDS = 1_000_000
GZIP_START = b"\x1f\x8b"


class Shards(NamedTuple):
    path: Path
    """The file, folder or pattern that the user gave."""
    files: list[Path]
    notes: list[str]

    @property
    def are_parquet(self) -> bool:
        return _is_parquet(self.files[0].name)


def holds_shards(path: Path) -> bool:
    is_a_folder = os.path.isdir(path)  # noqa: PTH112 (Path's can raise)
    return bool(_folder_of_shards(path) if is_a_folder else ENDING.search(path.name))


def find_shards(path: Path) -> Shards:
    """Return the files of one shard, of a folder, or of a pattern with `*` or `{0..9}` in its last part."""
    if folder := _folder_of_shards(path):
        names = _without_gzipped_copies(_shard_names(folder))
        families = {_set_name(name): name for name in reversed(names)}
        if len(families) > 1:
            raise InputError(
                f"{folder}: holds the shards of several sets ({', '.join(sorted(families.values())[:5])}). "
                f"Give a pattern in quotes, such as '{folder / _pattern(names[-1])}'."
            )
        return Shards(path, [folder / name for name in names], _gap_notes(names))
    if os.path.lexists(path):
        return Shards(path, [path], _sibling_notes(path))
    present = _shard_names(path.parent)
    if braces := BRACES.search(path.name):
        names = _expand_braces(path, braces)
        if missing := sorted(set(names) - set(present)):
            raise Absent(f"{path}: {len(missing):,} of its shards are missing, such as {missing[0]}.")
    elif not (names := _without_gzipped_copies(fnmatch.filter(present, path.name))):
        raise Absent(f"{path}: does not exist, or you may not read it. Check the path.")
    return Shards(path, [path.parent / name for name in names], [] if braces else _gap_notes(names))


def is_gzipped(file: Path) -> bool:
    """Whether a file is gzipped, by its content, since browsers unpack a download and keep its name."""
    try:
        with file.open("rb") as opened:
            return opened.read(len(GZIP_START)) == GZIP_START
    except OSError as error:
        raise unreadable(file, error) from error


def _folder_of_shards(path: Path) -> Path | None:
    """Return the folder with the shards: this one or its data/. Beside images, an archive is a stray file."""
    for folder in path, path / "data":
        if _shard_names(folder):
            return None if any(is_photo_name(entry.name) for entry in walk(path)) else folder
    return None


def _shard_names(folder: Path) -> list[str]:
    """Return the names of a folder's shards, in the order of their numbers."""
    names = []
    with suppress(InputError):
        names = [e.name for e in visible_entries(folder) if ENDING.search(e.name) and not is_folder(e)]
    return sorted(names, key=lambda name: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name))


def _without_gzipped_copies(names: list[str]) -> list[str]:
    """Drop each gzipped shard that is there unpacked too, as after `gunzip --keep`."""
    plain = {_stem(name) for name in names if name.lower().endswith(".tar")}
    return [name for name in names if not (name.lower().endswith("gz") and _stem(name) in plain)]


def _expand_braces(path: Path, braces: re.Match[str]) -> list[str]:
    numbers, (start, end) = range(int(braces[1]), int(braces[2]) + 1), braces.span()
    if not 0 < len(numbers) <= MAX_SHARDS:
        raise InputError(f"{path}: must name from 1 to {MAX_SHARDS:,} shards. Correct the range.")
    return [f"{path.name[:start]}{number:0{len(braces[1])}}{path.name[end:]}" for number in numbers]


def _sibling_notes(file: Path) -> list[str]:
    """Return a note if a shard is one of several: a shell expands `set-{0..9}.tar`, and the last one wins."""
    others = [
        name
        for name in _without_gzipped_copies(_shard_names(file.parent))
        if _set_name(name) == _set_name(file.name)
    ]
    if len(others) < 2:
        return []
    return [
        f"is one of {len(others):,} shards, and is read as a set of its own. For all of them as one set, "
        f"give '{file.parent / _pattern(file.name)}' in quotes"
    ]


def _gap_notes(names: list[str]) -> list[str]:
    numbered = [match for name in names if (match := NUMBERED.search(_stem(name)))]
    if len(numbered) < len(names):
        return []
    numbers = {int(match[1]) for match in numbered}
    expected = int(numbered[0][2] or 0) or max(numbers) - min(numbers) + 1
    if len(numbers) >= expected:
        return []
    return [f"has {len(numbers):,} shards, and their numbers suggest {expected:,}. Some may be missing"]


def _stem(name: str) -> str:
    return ENDING.sub("", name)


def _is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def _set_name(name: str) -> tuple[str, bool]:
    return NUMBERED.sub("", _stem(name)), _is_parquet(name)


def _pattern(name: str) -> str:
    return f"{_set_name(name)[0]}*{name.removeprefix(_stem(name))}"
