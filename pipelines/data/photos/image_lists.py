"""Lists of probes, distractors and noise: MegaFace's JSON, or one row per image."""

import json
import logging
import posixpath
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...runtime.errors import InputError
from ...runtime.rows import SEPARATORS, composed, plain_name, read_rows
from .images import is_photo_name
from .photo_lists import lists_people, read_paths, read_people, split_keeping_spaces, warn_of_case

log = logging.getLogger(__name__)

MAX_JSON_BYTES = 1 << 30


def read_labelled(file: Path, folder: Path | None = None) -> tuple[list[str], np.ndarray]:
    """Paths, and their identities as numbers, of a list that has a genuine pair."""
    names, people = read_identities(file, folder)
    if len(set(people)) == len(people):
        raise InputError(
            f"{file}: has no two images of one person, so there is no genuine pair. Its first row gave "
            f"{names[0]} of the person {people[0]}. Add images, or correct its columns."
        )
    if len(set(people)) == 1:
        log.warning("%s: all its images count as one person, %r. Check its columns.", file, people[0])
    return names, np.unique(people, return_inverse=True)[1]


def read_identities(file: Path, folder: Path | None = None) -> tuple[list[str], list[str]]:
    """Paths, and their identities. In a list of bare paths, the folder names the identity."""
    if file.is_fifo():
        raise InputError(f"{file}: is a pipe, and the list is read twice. Save it to a file.")
    if _is_json(file):
        names, people = _json_lists(file, "path", "id")
    elif lists_people(file, folder):
        rows = list(read_people(file))
        names, people = [row.path for row in rows], [row.person for row in rows]
    else:
        names = [plain_path(name) for name in read_paths(file, folder)]
        people = [name.rpartition("/")[0] for name in names]
    people = list(map(plain_name, people))
    if "" in people:
        raise InputError(f"{file}: {names[people.index('')]} has no person. Give one, or take the image out.")
    spellings = {person.lower(): person for person in people}
    if twin := next((person for person in people if spellings[person.lower()] != person), None):
        warn_of_case(file, twin, spellings[twin.lower()])
    return _each_once(file, names), people


def read_distractors(file: Path, folder: Path | None = None) -> list[str]:
    return _each_once(
        file, _json_lists(file, "path")[0] if _is_json(file) else list(read_paths(file, folder))
    )


def read_noise(file: Path, names: Sequence[str], depth: int) -> tuple[np.ndarray, int]:
    """Which of `names` the list has, by their last `depth` parts; and how many entries it has in all."""
    tails = [tail(name, depth) for name in names]
    with_marks = {each for each in tails if "," in each or ";" in each}

    def split(line: str) -> list[str]:
        whole = line.strip().strip(SEPARATORS + " ")
        return [whole] if tail(plain_path(whole), depth) in with_marks else split_keeping_spaces(line)

    entries = set()
    for row in read_rows(file, split):
        if not row.cells[0].startswith("#"):
            photos = [cell for cell in row.cells if is_photo_name(cell)]
            entries.add(tail(plain_path((photos or row.cells[:2])[-1]), depth))
    return np.array([each in entries for each in tails]), len(entries)


def plain_path(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def tail(name: str, depth: int) -> str:
    """The last parts of a plain path, without its ending: crops go round as both JPEG and PNG."""
    return stem("/".join(name.split("/")[-depth:]))


def stem_below(folder: str, name: str) -> str:
    return stem(posixpath.normpath(posixpath.join(folder, name)))


def stem(name: str) -> str:
    return composed(name.rpartition(".")[0] if is_photo_name(name) else name)


def _is_json(file: Path) -> bool:
    return ".json" in file.name.lower()  # MegaFace's lists end in .json_1000000_1


def _json_lists(file: Path, *keys: str) -> list[list[str]]:
    remedy = f"Give MegaFace's layout, with equally long lists under {' and '.join(keys)}."
    try:
        if file.stat().st_size > MAX_JSON_BYTES:
            raise InputError(
                f"{file}: is over the limit of {MAX_JSON_BYTES >> 30} GiB. List one path per row instead."
            )
        stored = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}). Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: is not JSON ({error}). {remedy}") from error
    lists = [stored.get(key) if isinstance(stored, dict) else None for key in keys]
    if not all(isinstance(each, list) and each for each in lists) or len(set(map(len, lists))) > 1:  # type: ignore[arg-type]
        raise InputError(f"{file}: lacks a list, or its lists differ in length. {remedy}")
    return [[str(entry) for entry in each or ()] for each in lists]


def _each_once(file: Path, names: list[str]) -> list[str]:
    """Names that differ in their ending alone may be two files, so they pass."""
    names = [plain_path(name) for name in names]
    if len(set(names)) < len(names):
        name, count = Counter(names).most_common(1)[0]
        raise InputError(f"{file}: names {name} {count} times, which would skew the scores. List it once.")
    return names
