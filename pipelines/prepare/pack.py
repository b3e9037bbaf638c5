"""Packing aligned crops into one RecordIO file, or into a folder for each person."""

import logging
import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..data.formats.aligned import (
    SOURCES_FILE,
    copy_sources,
    new_table,
    path_cell,
    read_manifest,
    source_paths,
)
from ..data.formats.packed import FOLDER_SOURCES, folder_name, mark_packed
from ..data.formats.recordio import MAX_LABEL, write_recordio
from ..data.formats.shards import holds_shards
from ..data.formats.sources import holds_records
from ..data.photos.folders import is_aligned_set
from ..data.photos.names import plain_name
from ..data.photos.reading import Reading
from ..data.photos.strings import Strings
from ..runtime.errors import InputError
from ..runtime.files import atomic, require_unused
from ..runtime.job import Job
from .scan import Scan, scan_sets
from .several_sets import JointNames

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Packed:
    images: int
    identities: int
    skipped: list[str]
    """Each file that was left out, with the cause."""


class _LabelTooLarge(Exception):
    pass


def pack(
    data: Path | Sequence[Path],
    out: Path,
    reading: Reading | None = None,
    job: Job | None = None,
    *,
    folders: bool = False,
) -> Packed:
    """Write one set or several to the new folder `out`: as RecordIO, or else as plain `folders`."""
    paths, job = [data] if isinstance(data, Path) else data, job or Job.without_torch()
    reading = reading or Reading()
    job.on_main(lambda: check_packing(paths, out, folders=folders))
    write = partial(_write, out=out, same_names=reading.same_names, folders=folders)
    return scan_sets(paths, reading, job, write, with_files=True)


def check_packing(paths: Sequence[Path], out: Path, *, folders: bool) -> None:
    """Raise the errors that can be found without opening a set."""
    require_unused(out)
    path, *others = paths
    if not (others or folders) and holds_records(path) and not (is_aligned_set(path) or holds_shards(path)):
        raise InputError(
            f"{path}: is a RecordIO set already, and `train` reads it as it is. Give one folder per "
            "identity, a list, tars, Parquet, a set from `svface align` or several sets, or add --folders."
        )


def _write(scans: list[Scan], out: Path, same_names: str | None, folders: bool) -> Packed:
    packing = _Packing(scans, same_names, lists_sources=folders or len(scans) > 1)
    try:
        (packing.write_folders if folders else packing.write_records)(out)
    except _LabelTooLarge as label:
        log.warning("%s: RecordIO cannot hold the label %s. Packing again, with names.", scans[0].path, label)
        assert scans[0].stream
        scans[0].stream = scans[0].stream.with_names()
        return _write(scans, out, same_names, folders)
    if len(sizes := packing.sizes) > 1:
        commonest = ", ".join(f"{count:,} of {size}" for size, count in sizes.most_common(3))
        text = "%s: the images have %d sizes (%s). svface resizes them, but arcface_torch does not."
        log.warning(text, out, len(sizes), commonest)
    notes = [note for scan in scans for note in scan.notes()]
    return Packed(sizes.total(), len(packing.people), [*notes, *packing.skipped.values()])


class _Packing:
    """One pass that writes the usable images of some sets, and counts what it meets."""

    def __init__(self, scans: list[Scan], same_names: str | None, *, lists_sources: bool) -> None:
        self._scans, self._same_names, self._lists_sources = scans, same_names, lists_sources
        self._sources = [source for scan in scans for source in scan.sources]
        self._paths, self._sets = Strings(), array("i")
        self.sizes, self.people, self.skipped = Counter[str](), set[str | int](), dict[int, str]()

    def __len__(self) -> int:
        return self.sizes.total()

    def write_records(self, out: Path) -> None:
        """Write RecordIO. A lone stream's numbers stay its labels, and names are numbered as they come."""
        names = dict[str, int]()

        def records() -> Iterator[tuple[int, bytes]]:
            for person, file in self._files():
                if isinstance(person, int) and person > MAX_LABEL:
                    raise _LabelTooLarge(person)
                yield names.setdefault(person, len(names)) if isinstance(person, str) else person, file

        def add_files(draft: Path) -> None:
            mark_packed(draft, "recordio")
            if self._lists_sources:
                self._list_sources(draft / SOURCES_FILE, "record", range(len(self._paths)))
            else:
                self._copy_sources(self._scans[0].path, draft)

        write_recordio(out, records(), names, add_files, self._sources)

    def write_folders(self, out: Path) -> None:
        with atomic(out, self._sources) as draft:
            draft.mkdir()
            files, made = Strings(), set[str | int]()
            for person, file in self._files():
                folder = folder_name(str(person))
                if person not in made:  # an error where the file system takes two names for one
                    (draft / folder).mkdir()
                    made.add(person)
                files.append(name := f"{folder}/{len(files):08}.{'png' if file[1:4] == b'PNG' else 'jpg'}")
                (draft / name).write_bytes(file)
            self._list_sources(draft / FOLDER_SOURCES, "file", map(path_cell, files))
            mark_packed(draft, "folders")
            os.sync()  # far quicker than once for each file

    def _files(self) -> Iterator[tuple[str | int, bytes]]:
        """Yield each usable image's person and file."""
        scans = self._scans
        names = JointNames([scan.path for scan in scans], scans[0].images)
        if len(scans) > 1 and all(scan.images for scan in scans):  # refuse namesakes before writing any
            for number, scan in enumerate(scans):
                for name in scan.images.people if scan.images else ():
                    names.person(number, name, self._same_names)
        for number, scan in enumerate(scans):
            before, skipped_before = len(self), len(self.skipped)
            for image in scan.results():
                if isinstance(image, str):
                    self.skipped[len(self) + len(self.skipped)] = image
                    continue
                person = image.person
                if len(scans) > 1:
                    person = plain_name(names.person(number, str(person), self._same_names))
                if self._lists_sources:
                    self._paths.append(names.prefix(number) + image.name)
                    self._sets.append(number)
                self.sizes[image.size] += 1
                self.people.add(person)
                yield person, image.file
            if len(self) == before:
                problems = [*scan.notes(), *list(self.skipped.values())[skipped_before:]]
                cause = f" ({problems[0]})" if problems else ""
                raise InputError(
                    f"{scan.path}: holds no usable image with a label{cause}. Run `svface inspect` on it."
                )

    def _list_sources(self, table: Path, title: str, keys: Iterable[object]) -> None:
        sets = [scan.path.absolute() for scan in self._scans]
        with new_table(table, title, "path", "set") as add:
            for key, path, number in zip(keys, self._paths, self._sets, strict=True):
                add([key, path_cell(path), sets[number]])

    def _copy_sources(self, path: Path, draft: Path) -> None:
        if not is_aligned_set(path) or source_paths(path) is None:
            return
        if len(self) + len(self.skipped) == read_manifest(path).images:
            copy_sources(path, draft, without=self.skipped)
        else:
            text = "%s: left out %s, since corruption has changed the number of records"
            log.warning(text, path, SOURCES_FILE)
