"""Erasing from aligned and packed sets. Everybody else keeps their label, and their images byte for byte."""

import codecs
import itertools
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import numpy as np

from ...data.forgotten import FORGOTTEN, read_forgotten
from ...data.formats.aligned import (
    PARTS,
    SHEET_FILE,
    SKIPPED_FILE,
    SOURCES_FILE,
    UPDATING,
    copy_sources,
    part_file,
    read_manifest,
    skipped_photos,
    table_rows,
)
from ...data.formats.index import offsets_of
from ...data.formats.interface import COPY_BLOCK, Source
from ...data.formats.packed import FOLDER_SOURCES
from ...data.formats.recordio import INDEX, NAMES_FILE, RECORDS, read_names, write_names
from ...data.formats.stamps import STAMPS_FILE, copy_stamps, path_digests, read_stamps
from ...data.photos.folders import MANIFEST, UNFINISHED
from ...data.photos.image_set import ImageFiles, ImageSet
from ...data.photos.images import CorruptImage
from ...data.photos.names import NOBODY, composed, join_spellings
from ...data.photos.nesting import person_of
from ...data.record_images import Records
from ...runtime.errors import InputError
from ...runtime.files import DRAFT, atomic, remove
from ...runtime.job import Job
from ...runtime.lock import locked
from ...runtime.permissions import inherit_privacy
from ...runtime.swap import finish_swap, swapping
from ..align.parts import SHEET_CROPS
from ..align.plan import AlignmentPlan
from ..align.run import PLAN
from ..align.summary import contact_sheet
from .place import Place, open_set


class OwnSet(Place):
    """A set that svface wrote. Its changed files are written beside the old ones, and swapped in at once."""

    def look(self) -> None:
        finish_swap(self.path)
        self.was_erased = any(map(read_forgotten(self.path).has_person, self.target.names))
        self.names = read_names(self.path / NAMES_FILE) if (self.path / NAMES_FILE).exists() else []
        self.search()
        if any(map(self.target.is_named, self.names)):
            self.traces.append(f"their name in {NAMES_FILE}")

    def search(self) -> None:
        """Set `images`, `theirs` and what else is known of the target."""
        raise NotImplementedError

    def rewrite(self, new: Path) -> list[str]:
        """Write the files that change into `new`. Return the relative paths of those that go."""
        raise NotImplementedError

    @contextmanager
    def held(self) -> Iterator[Self]:
        with locked(self.path, Job.without_torch(), "working"):
            yield type(self)(self.path, self.target)

    def unfinished_work(self) -> list[Path]:
        entries = [*self.path.glob(".*"), *self.path.glob(f"{PARTS}/.*")]
        return [entry for entry in entries if DRAFT.fullmatch(entry.name)]

    def erase(self) -> None:
        obsolete = list[str]()
        with swapping(self.path, obsolete) as new:
            obsolete += self.rewrite(new)
            if (self.path / SOURCES_FILE).exists() and self.theirs.any():
                copy_sources(self.path, new, set(np.flatnonzero(self.theirs).tolist()))
            if self.names:
                labels = np.setdiff1d(self.images.labels[self.theirs], self.images.labels[~self.theirs])
                gone = {self.images.people[label] for label in labels if label != NOBODY}
                gone.update(filter(self.target.is_named, self.names))
                write_names(new / NAMES_FILE, ("" if name in gone else name for name in self.names))
            self.remember(new / FORGOTTEN)

    def remember(self, file: Path) -> None:
        """Write the record that keeps them from returning."""
        forgotten = read_forgotten(self.path)
        # A record's key 0 passes to another image, so it names nobody for good.
        images = (name for name in self.their_images() if name.split("/")[-1] != "0")
        stamps = read_stamps(self.path)
        theirs = np.isin(stamps["path"], path_digests(Place.their_images(self)))
        files = np.setdiff1d(stamps["content"][theirs], np.append(stamps["content"][~theirs], b""))
        forgotten.add(self.lasting_names(), images, files.tolist())
        file.write_text(forgotten.model_dump_json())
        for sibling in self.path.iterdir():
            if sibling.name in (NAMES_FILE, SOURCES_FILE, FOLDER_SOURCES, RECORDS, UNFINISHED):
                inherit_privacy(sibling, file)

    def lasting_names(self) -> frozenset[str]:
        """Return the names that will still mean them when the set is updated."""
        return self.target.names

    def open_records(self, *, is_derived: bool) -> None:
        self.images = open_set(self.path)
        self.theirs = self.target.select(self.images, is_derived=is_derived)
        if (self.images.labels == NOBODY).any() or self.images.notes:
            self.beyond_reach.append(
                f"{self.path}: has corrupt or unlisted records, which may be theirs. See `svface inspect`"
            )

    @property
    def source(self) -> Source:
        assert isinstance(self.images.store, Records)
        return self.images.store.dataset.sources[0]

    def cuts(self) -> np.ndarray:
        """Return the start and the end of each of their records, in the order of the bytes."""
        rows = self.source.index.rows[self.theirs]
        rows = rows[offsets_of(rows).argsort()]
        return np.column_stack([offsets_of(rows), offsets_of(rows) + rows["size"]])


class PackedPlace(OwnSet):
    kind = "packed set"

    def search(self) -> None:
        if (self.path / RECORDS).stat().st_size:
            self.open_records(is_derived=True)
        if self.theirs.any():
            self.note_links(*(self.path / name for name in (RECORDS, NAMES_FILE, SOURCES_FILE)))

    def origins(self) -> dict[str, str]:
        with suppress(InputError):  # a set with one source has no such column
            rows = itertools.compress(table_rows(self.path / SOURCES_FILE, "set"), self.theirs)
            return {origin: image for image, origin in rows}
        return {}

    def rewrite(self, new: Path) -> list[str]:
        if not self.theirs.any():
            return []
        _copy_without(self.path / RECORDS, new / RECORDS, cuts := self.cuts())
        offsets, keys = offsets_of(self.source.index.rows[~self.theirs]), self.source.index.keys[~self.theirs]
        offsets -= np.append(0, np.diff(cuts).cumsum())[cuts[:, 0].searchsorted(offsets)]
        if (self.path / SOURCES_FILE).exists():
            keys = np.arange(len(keys))
        else:  # lists and decisions name these images by their keys. But arcface_torch needs a key 0
            keys[:1] = 0
        if (self.path / INDEX).exists():
            np.savetxt(new / INDEX, np.column_stack([keys, offsets]), "%d", "\t")
        return []


class AlignedPlace(OwnSet):
    kind = "aligned set"

    def search(self) -> None:
        self.manifest = read_manifest(self.path)
        if self.manifest.images:
            self.open_records(is_derived=False)
        depth = max((name.count("/") for name in self.names), default=0) + 1
        self.skipped = {
            row: (path, reason)
            for row, (path, reason) in enumerate(skipped_photos(self.path))
            if self.target.is_named(person_of(path, depth)) or composed(path) in self.target.images
        }
        if self.skipped:
            self.traces.append(f"{len(self.skipped):,} row(s) of {SKIPPED_FILE}")
        if self.theirs.any():
            tables = (self.path / name for name in (NAMES_FILE, SOURCES_FILE, SHEET_FILE))
            self.note_links(*tables, *(part_file(self.path, part) for part, _ in self._cuts_by_part()))
            inputs = (self.manifest.recipe.get(key, "") for key in ("PHOTOS", "--images"))
            for root in filter(os.path.isabs, (codecs.decode(each, "unicode_escape") for each in inputs)):
                self.note_photos(str(Path(root, name)) for name in self.their_images())

    def their_images(self) -> set[str]:
        return super().their_images() | {path for path, _ in self.skipped.values()}

    def unfinished_work(self) -> list[Path]:
        return [*super().unfinished_work(), *self.path.glob(UPDATING), *self.path.glob(UNFINISHED)]

    def rewrite(self, new: Path) -> list[str]:
        manifest, sizes = self.manifest.model_copy(deep=True), list(self.manifest.part_sizes)
        for part, cuts in self._cuts_by_part():
            (new / PARTS).mkdir(exist_ok=True)
            _copy_without(part_file(self.path, part), part_file(new, part), cuts)
            sizes[part] -= int(np.diff(cuts).sum())
        if self.skipped:
            copy_sources(self.path, new, self.skipped, SKIPPED_FILE)
        if (self.path / STAMPS_FILE).exists():
            copy_stamps(self.path, new, self.their_images())
        for is_theirs, (_, turn, doubtful) in zip(
            self.theirs, table_rows(self.path / SOURCES_FILE, "turn", "doubtful"), strict=False
        ):
            manifest.turned -= int(is_theirs and turn != "0")
            manifest.doubtful -= int(is_theirs and doubtful != "0")
        rest = self.images.take(np.flatnonzero(~self.theirs))
        manifest.images, manifest.identities = len(rest), len(np.unique(rest.labels[rest.labels != NOBODY]))
        manifest.skipped = Counter(manifest.skipped) - Counter(reason for _, reason in self.skipped.values())
        manifest.part_sizes = sizes
        (new / MANIFEST).write_text(manifest.model_dump_json(indent=1))
        if (self.path / SHEET_FILE).exists() and (crops := list(_spread(rest))):
            (new / SHEET_FILE).write_bytes(contact_sheet(crops))
        return [SHEET_FILE]  # unless there is a new one

    def _cuts_by_part(self) -> Iterator[tuple[int, np.ndarray]]:
        if self.theirs.any():
            starts, cuts = np.cumsum([0, *self.manifest.part_sizes]), self.cuts()
            parts = starts.searchsorted(cuts[:, 0], "right") - 1
            yield from ((part, cuts[parts == part] - starts[part]) for part in np.unique(parts).tolist())


class UnfinishedAlignment(OwnSet):
    """Its plan lists them, so it starts anew without them."""

    kind = "unfinished alignment"

    def search(self) -> None:
        if (self.path / PLAN).exists():
            with closing(AlignmentPlan(self.path / PLAN)) as plan:
                paths = (composed(os.fsdecode(photo.path)) for photo in plan.photos(range(plan.size)))
                if any(map(self.target.is_named, plan.names())) or not self.target.images.isdisjoint(paths):
                    self.traces.append("its plan and all its crops, so it starts anew")

    def their_images(self) -> set[str]:
        return set(self.target.images)

    def erase(self) -> None:
        with atomic(self.path / FORGOTTEN) as draft:
            self.remember(draft)
        tables = NAMES_FILE, SOURCES_FILE, SKIPPED_FILE, SHEET_FILE, STAMPS_FILE
        work = [*self.path.glob(f"{UNFINISHED}/*"), *self.path.glob(f"{PARTS}/[0-9]*.rec")]
        # The plan goes last, since it tells the next try that there is more to do.
        for path in sorted([*work, *(self.path / name for name in tables)], key=(self.path / PLAN).__eq__):
            remove(path)


@dataclass(frozen=True)
class PackedFiles(ImageFiles):
    """The files of `svface pack --folders`, named by their photos."""

    photos: list[str]

    def name(self, row: int) -> str:
        return self.photos[row]


class FoldersPlace(OwnSet):
    kind = "set in plain folders"

    def search(self) -> None:
        if not (table := self.path / FOLDER_SOURCES).exists():
            raise InputError(f"{table}: is missing, so svface cannot tell its own files there. Restore it.")
        rows = list(table_rows(table, "file"))
        self.files = [file.removeprefix("./") for _, file in rows]
        if odd := [file for file in self.files if not re.fullmatch(r"[^./][^/]*/\d+\.(jpg|png)", file)]:
            raise InputError(f"{table}: lists {odd[0]!r}, which svface did not write. Restore the table.")
        labels, people = join_spellings(unquote(file.partition("/")[0]) for file in self.files)
        store = PackedFiles(self.path, self.files, [photo for photo, _ in rows])
        self.images = ImageSet(self.path, store, range(len(rows)), labels, people, True).unchecked()
        self.theirs = self.target.select(self.images, is_derived=True)
        own = {self.path / self.files[at] for at in np.flatnonzero(self.theirs)}
        self.note_links(*sorted(own))
        folders = (folder for folder in self.path.glob("*/") if self.target.is_named(unquote(folder.name)))
        there = {file for folder in folders for file in folder.iterdir()}
        self.beyond_reach += [f"{file}: svface did not write it" for file in sorted(there - own)]
        self.beyond_reach += [f"{file}: was moved or deleted" for file in sorted(own) if not file.exists()]

    def rewrite(self, new: Path) -> list[str]:
        rows = np.flatnonzero(self.theirs).tolist()
        copy_sources(self.path, new, set(rows), FOLDER_SOURCES)
        return [self.files[row] for row in rows]


def _spread(images: ImageSet) -> Iterator[tuple[str, bytes]]:
    """Yield the people and the crops of a contact sheet."""
    for at in range(0, len(images), -(-len(images) // SHEET_CROPS) or 1):
        with suppress(CorruptImage):
            images.pixels(at)
            yield images.person(at), images.read(at)


def _copy_without(file: Path, to: Path, cuts: np.ndarray) -> None:
    """Copy a file without the ranges of bytes in `cuts`."""
    with file.open("rb") as old, to.open("wb") as new:
        for start, end in cuts.tolist():
            while piece := old.read(min(COPY_BLOCK, start - old.tell())):
                new.write(piece)
            old.seek(end)
        shutil.copyfileobj(old, new)
