"""Erasing from a cleaned set: its records, and its decisions, review page and embeddings."""

import codecs
import csv
import html
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...data.formats.aligned import SOURCES_FILE
from ...data.formats.recordio import RECORDS
from ...data.formats.sources import CLEANING
from ...data.photos.names import NOBODY
from ...runtime.rows import read_lines
from ..clean.decisions_file import DecisionRow, decision_rows, image_key, name_in
from ..clean.embeddings import COPIES, IMAGES
from ..clean.manifest import DECISIONS_FILE, MANIFEST, REVIEW_FILE, digest_of, keys_digest, read_manifest
from ..clean.run import EMBEDDINGS
from .person import Target, has_a_folder_each
from .sets import PackedPlace

FIGURE = re.compile(r"<figure>.*?</figure>\n?", re.DOTALL)
CAPTION = re.compile(r"<small>(.*?)</small>", re.DOTALL)


class CleanedPlace(PackedPlace):
    kind = "cleaned set"

    def search(self) -> None:
        self.decisions, self.review = self.path / DECISIONS_FILE, self.path / REVIEW_FILE
        self.manifest = read_manifest(self.path)
        merges = {
            (name_in(row.identity), name_in(row.new_identity))
            for row in self._rows()
            if (row.action, row.reason) == ("relabel", "same_person")
        }
        self.joined_with = {new for old, new in merges if self.target.is_named(old)} - self.target.names
        merged_in = {old for old, new in merges if self.target.is_named(new)}
        self.with_aliases = Target(self.target.names | merged_in, self.target.images)
        if (self.path / RECORDS).exists():
            super().search()
        by_folder = has_a_folder_each(self.images)
        self.gone = set(map(image_key, super().their_images()))
        self.gone |= {row.image for row in self._rows() if self._is_theirs(row, by_folder)}
        copies = (row for row in self._rows() if (row.action, row.reason) == ("drop", "duplicate"))
        self.gone |= {row.image for row in copies if row.match in self.gone}
        self.theirs |= np.fromiter((key in self.gone for key in self._keys()), bool)

        self.edits = {
            row.line: (row, cells) for row in self._rows() if (cells := self._edited(row)) != row.cells
        }
        self.traces += [f"{len(self.edits):,} row(s) of {DECISIONS_FILE}"] * bool(self.edits)
        page = self.review.read_text("utf-8", "surrogateescape") if self.review.exists() else ""
        self.shown = {name.encode(errors="replace").decode() for name in self.their_images()}
        self.page = FIGURE.sub(lambda figure: "" if self._shows_them(figure[0]) else figure[0], page)
        self.traces += [f"pictures in {REVIEW_FILE}"] * (self.page != page)
        moved = (
            row for row in self._rows() if row.action == "relabel" and row.image in self.gone
            and not self.with_aliases.was_filed_as(name_in(row.new_identity), row.image, False)
        )  # fmt: skip
        if not (self.path / SOURCES_FILE).exists() and (labels := {row.new_identity for row in moved}):
            self.beyond_reach.append(
                f"{self.path}: has no {SOURCES_FILE} to tell which images of {', '.join(sorted(labels))} "
                "were theirs before the cleaning. Search with --face"
            )
        if self.has_them:
            self.note_links(self.decisions, self.review)

    def their_images(self) -> set[str]:
        return super().their_images() | self.gone

    def dropped_images(self) -> Iterator[str]:
        return (row.image for row in self._rows() if row.action == "drop" and row.image not in self.gone)

    def lasting_names(self) -> frozenset[str]:
        # Among joined sets, a number that has become free goes to the next set's person.
        is_joined = bool(self.manifest and " " in self.manifest.embedding.data)
        return frozenset(name for name in self.with_aliases.names if not (is_joined and name.isdecimal()))

    def unfinished_work(self) -> list[Path]:
        """Return the workspace too. Its embeddings go by position, so they are computed again."""
        embeddings, is_finished = self.path / EMBEDDINGS, self.manifest and self.manifest.applied
        stays = {embeddings / IMAGES, embeddings / COPIES} if is_finished and not self.has_them else set()
        work = {*self.path.glob(f"{CLEANING}/*"), *embeddings.glob("*")} - {embeddings} - stays
        return [*super().unfinished_work(), *sorted(work)]

    def rewrite(self, new: Path) -> list[str]:
        assert self.manifest
        manifest, before = self.manifest.model_copy(deep=True), digest_of(self.decisions)
        if self.review.exists():
            (new / REVIEW_FILE).write_text(self.page, "utf-8", "surrogateescape")
        if self.edits:
            self._write_decisions(new / DECISIONS_FILE)
        # Decisions that had the user's edits still do, and those that were applied still are.
        for stage in manifest.decided, manifest.applied:
            if stage and stage.digest == before and self.edits:
                stage.digest = str(digest_of(new / DECISIONS_FILE))
        if manifest.applied:
            labels = self.images.labels[~self.theirs]
            manifest.applied.images = len(labels)
            manifest.applied.identities = len(np.unique(labels[labels != NOBODY]))
            named = {row.image for row in self._rows()} - self.gone
            named.difference_update(self._keys())
            kept = itertools.compress(self._keys(), ~self.theirs)
            manifest.left_after_erasing = keys_digest(itertools.chain(kept, named))
        (new / MANIFEST).write_text(manifest.model_dump_json())
        return super().rewrite(new)

    def _keys(self) -> Iterator[str]:
        return map(image_key, self.images.names())

    def _rows(self) -> Iterator[DecisionRow]:
        return decision_rows(self.decisions) if self.decisions.exists() else iter(())

    def _is_theirs(self, row: DecisionRow, by_folder: bool) -> bool:
        target, identity = self.with_aliases, name_in(row.identity)
        was_theirs = target.is_named(identity) or target.was_filed_as(identity, row.image, by_folder)
        became_theirs = row.action != "keep" and target.is_named(name_in(row.new_identity))
        return was_theirs or became_theirs or row.image in target.images

    def _edited(self, row: DecisionRow) -> list[str]:
        """Return no cells for a row of theirs. Another's row loses the cells that refer to them."""
        if row.image in self.gone:
            return []
        cells = list(row.cells)
        if row.new_identity and self.with_aliases.was_filed_as(name_in(row.new_identity), row.match, False):
            cells[row.columns["new_identity"]] = ""
        if row.match in self.gone or self._is_their_benchmark_image(row.match):
            cells[row.columns["match"]] = ""
        return cells

    def _is_their_benchmark_image(self, name: str) -> bool:
        return self.with_aliases.is_in_path(name.partition(": ")[2])

    def _shows_them(self, figure: str) -> bool:
        """Whether a caption, which is an image's name and perhaps ` of ` and its person's, is theirs."""
        return any(
            not self.shown.isdisjoint(
                [caption, *(caption[: of.start()] for of in re.finditer(" of ", caption))]
            )
            or self._is_their_benchmark_image(caption)
            for caption in map(html.unescape, CAPTION.findall(figure))
        )

    def _write_decisions(self, file: Path) -> None:
        """Copy the decisions with the edits. All other lines stay as the user has saved them."""
        with self.decisions.open("rb") as old:
            encoding = "utf-8-sig" if old.read(3) == codecs.BOM_UTF8 else "utf-8"
        with file.open("w", encoding=encoding, newline="") as text:
            for number, line in read_lines(self.decisions):
                if number not in self.edits:
                    text.write(line)
                elif cells := self.edits[number][1]:
                    separator = self.edits[number][0].separator
                    csv.writer(text, delimiter=separator, lineterminator="\n").writerow(cells)
