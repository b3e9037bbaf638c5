"""The crops that a set holds already, for an update to take over where a photo has not changed."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...data.dataset import Dataset
from ...data.formats.aligned import SKIPPED_FILE, SOURCES_FILE, source_paths, table_rows
from ...data.formats.stamps import DigestIndex, path_digests, read_stamps
from ...data.photos.images import CorruptImage
from ...data.photos.reading import Reading
from ...data.photos.strings import Strings
from ...inference.cropping import UNREADABLE, Skip
from ...runtime.outages import Patience
from .outcomes import NO_PERSON, Encoded

log = logging.getLogger(__name__)


class EarlierCrops:
    """What became of each photo when a set was last aligned. Its methods are safe in threads."""

    def __init__(self, folder: Path, patience: Patience) -> None:
        self._dataset, self._patience = Dataset([folder], (), Reading(patience=patience)), patience
        stamps = read_stamps(folder)
        self._cells = Strings()  # a crop's turn and doubt, or a skip's reason and detail
        paths = path_digests(self._noted_paths(folder) if len(stamps) else ())
        places = DigestIndex(paths).find(stamps["path"])
        self._stamps, self._places = stamps[places >= 0], places[places >= 0]
        self._by_stamp, self._by_content = (DigestIndex(self._stamps[key]) for key in ("stamp", "content"))
        if not len(self._stamps):
            log.info("%s does not record the state of its photos, so this update aligns them all.", folder)

    def outcomes(
        self, stamps: np.ndarray, readers: Sequence[Callable[[], bytes]]
    ) -> Iterator[Encoded | Skip | None]:
        """Yield each photo's earlier crop or skip, or None if it has to be aligned.

        A photo with a new stamp may only have been moved or copied, so its reader is called, which notes the
        digest of its `content` in `stamps`.
        """
        for stamp, read, row in zip(stamps, readers, self._by_stamp.find(stamps["stamp"]), strict=True):
            if row < 0 and len(self._stamps):
                with suppress(CorruptImage):
                    read()
                (row,) = self._by_content.find(np.array([stamp["content"]]))
            if row < 0 or self._stamps[row]["points"] != stamp["points"]:
                yield None
            else:
                stamp["content"] = self._stamps[row]["content"]
                yield self._outcome(int(self._places[row]))

    def _noted_paths(self, folder: Path) -> Iterator[str]:
        """Yield the paths of the crops in their order, then of the skips that the same photo would meet."""
        if source_paths(folder, len(self._dataset)) is None:
            return
        for path, *cells in table_rows(folder / SOURCES_FILE, "turn", "doubtful"):
            self._cells.append(",".join(cells))
            yield path
        for path, reason, detail in table_rows(folder / SKIPPED_FILE, "reason", "detail"):
            if reason not in (UNREADABLE, NO_PERSON.reason):
                self._cells.append(f"{reason},{detail}")
                yield path

    def _outcome(self, place: int) -> Encoded | Skip | None:
        first, _, second = self._cells[place].partition(",")
        if place >= len(self._dataset):
            return Skip(first, second)
        try:
            jpeg = self._patience.retry_on_outage(self._dataset.record(place).read)
            return Encoded(jpeg, int(first), bool(int(second)))
        except (CorruptImage, ValueError):  # a damaged record, or an edited row
            return None
