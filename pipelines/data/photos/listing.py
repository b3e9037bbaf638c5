"""Listing the image files of a folder or of a list, with their people and all that is odd about them."""

import logging
import os
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import numpy as np

from ...runtime.errors import InputError
from ...runtime.progress import tracked
from ...runtime.threads import in_order
from .dead_links import is_dead_link, missing_notes
from .folders import is_aligned_set, is_folder, is_housekeeping, visible_entries, walk
from .image_lists import ListedImage, read_image_list
from .image_set import ImageFiles, ImageSet, locate
from .images import SUFFIXES
from .left_out import LeftOut
from .names import NOBODY, plain_name
from .nesting import doubt_of_depth, person_of
from .reading import Reading
from .strings import StringIndex, Strings

log = logging.getLogger(__name__)

T = TypeVar("T")

LOOKUP_THREADS, LOOKUPS_AT_ONCE = 32, 256  # threads hide the storage's latency


def list_files(path: Path, reading: Reading, *, people: bool = True) -> ImageSet:
    """List a folder, or the files that a list names. With `people`, images that have none are left out.

    People are spelled as their folders are, since a training set's fingerprint depends on that.
    """
    images = (_list_folder if os.path.isdir(path) else _list_named_files)(path, reading, people)  # noqa: PTH112
    return replace(without_nobody(images) if people else images, patience=reading.patience)


def each_once(file: Path, root: Path, rows: Iterable[ListedImage]) -> ImageSet:
    """Gather a list's rows, with the people in the order of their names. A repeated row counts once."""
    names, lines, numbers, seen = Strings(), array("q"), array("i"), {"": 0}
    for line, path, person in rows:
        names.append(path)
        lines.append(line)
        numbers.append(seen.setdefault(person, len(seen)))
    people = sorted(seen)[1:]
    label_of = np.full(len(seen), NOBODY, np.int32)
    label_of[[seen[person] for person in people]] = np.arange(len(people))
    is_first = np.ones(len(names), bool)
    for first, later in StringIndex(len(names), names.__getitem__).repeats():
        if numbers[first] != numbers[later]:
            raise InputError(
                f"{file}, lines {lines[first]} and {lines[later]}: {names[first]} is listed more than once, "
                "and not with the same person. Keep one of the rows."
            )
        is_first[later] = False
    spellings = {person.lower(): person for person in people}
    if twin := next((person for person in people if spellings[person.lower()] != person), None):
        text = "%s: %r and %r count as two people. If they are one, spell them alike."
        log.warning(text, file, twin, spellings[twin.lower()])
    images = ImageSet(file, ImageFiles(root, names), range(len(names)), label_of[numbers], people)
    return images if is_first.all() else images.take(np.flatnonzero(is_first))


def without_nobody(images: ImageSet) -> ImageSet:
    """Leave out the images that have no person, and say so."""
    if not (strays := Strings(map(images.name, np.flatnonzero(images.labels == NOBODY).tolist()))):
        return images
    cause = "are in no person's folder" if os.path.isdir(images.path) else "have no person"  # noqa: PTH112
    note = f"left out {len(strays):,} image(s) that {cause}, such as {strays[0]}"
    kept = images.take(np.flatnonzero(images.labels != NOBODY))
    return replace(kept, without_person=strays, notes=[note, *images.notes])


def located(root: Path, rows: Iterable[T], path_of: Callable[[T], str]) -> Iterator[tuple[T, str | None]]:
    """Yield each row of a list with the path of its file, or with None if there is none."""
    return in_order(lambda row: (row, locate(root, path_of(row))), rows, LOOKUP_THREADS, LOOKUPS_AT_ONCE)


def none_exists(file: Path, example: Path | str) -> InputError:
    return InputError(
        f"{file}: none of its photos exists, such as {example}. Set --images (in a config, data.images) to "
        "the folder that its paths start from."
    )


def _list_folder(folder: Path, reading: Reading, with_people: bool) -> ImageSet:
    suffixes, prefix = reading.suffixes or SUFFIXES, os.path.join(folder, "")  # noqa: PTH118
    is_one_person = reading.unlabelled and any(
        entry.name.lower().endswith(suffixes) and not is_folder(entry) for entry in visible_entries(folder)
    )
    depth, notes = reading.person_depth or 1, list[str]()
    names, labels, people, missing = Strings(), array("i"), list[str](), set[int]()
    left_out, dead_links = LeftOut(), Strings()

    @lru_cache
    def leaves_out_set(path: str) -> bool:
        if is_set := is_aligned_set(path):  # its only image is a contact sheet
            notes.append(f"left out the aligned set {path.removeprefix(prefix)}: give it by itself")
        return is_set

    def skips(entry: os.DirEntry[str]) -> bool:
        return not reading.as_first_release and (leaves_out_set(entry.path) or is_housekeeping(entry))

    for entry in _with_progress(folder, walk(folder, skips)):
        name, is_dead = entry.path.removeprefix(prefix), is_dead_link(entry)
        if name.lower().endswith(suffixes):
            # Release 0.1 left out a set's own images, but not those in folders below it.
            if reading.as_first_release and not with_people and leaves_out_set(entry.path.rpartition("/")[0]):
                continue
            if is_dead:  # it stays, to be named as unreadable
                missing.add(len(names))
            names.append(name)
            person = "." if is_one_person else person_of(name, depth)
            is_named = person if reading.as_first_release else person.strip()
            if is_named and [person] != people[-1:]:
                people.append(person)
            labels.append(len(people) - 1 if is_named else NOBODY)
        elif is_dead:
            dead_links.append(entry.path)
        else:
            left_out.add(name)

    files = ImageFiles(folder, names)
    images = ImageSet(folder, files, range(len(names)), np.asarray(labels), people, missing=missing)
    notes += missing_notes(images, reading, dead_links)
    if with_people and not reading.unlabelled and (doubt := doubt_of_depth(folder, names, depth)):
        if not (reading.person_depth or reading.as_first_release):
            raise InputError(
                f"{folder}: {doubt}. If they are one person's videos or sessions, say so with "
                "--person-depth 1."
            )
        notes.append(doubt)
    if with_people and not reading.as_first_release:
        notes += _same_person_notes(people)
    return replace(images, notes=notes + left_out.notes())


def _list_named_files(file: Path, reading: Reading, with_people: bool) -> ImageSet:
    root, absent = reading.images or file.parent, set[str]()

    def as_found() -> Iterator[ListedImage]:
        rows = read_image_list(file, root, people=with_people, depth=reading.person_depth)
        for row, path in located(root, _with_progress(file, rows), lambda row: row.path):
            if not path:
                absent.add(row.path)
            yield row._replace(path=path or row.path)

    images = each_once(file, root, as_found())
    if not absent:
        return images
    if len(absent) == len(images):
        raise none_exists(file, root / min(absent))
    images = replace(images, missing={row for row in images.rows if images.store.name(row) in absent})
    return replace(images, notes=missing_notes(images, reading))


def _with_progress(path: Path, items: Iterator[T]) -> Iterator[T]:
    # Every rank lists, and only the first one logs.
    return tracked(items, f"Listing {path}", show=log.isEnabledFor(logging.INFO))


def _same_person_notes(people: list[str]) -> list[str]:
    first: dict[str, str] = {}
    twins = [(other, name) for name in people if (other := first.setdefault(plain_name(name), name)) != name]
    if not twins:
        return []
    return [
        f"{len(twins):,} folder(s) are one person with another, such as {twins[0][1]!a} with {twins[0][0]!a}"
    ]
