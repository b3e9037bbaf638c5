"""Training sets of RecordIO records."""

from functools import partial
from pathlib import Path

from ...runtime.errors import InputError
from ...runtime.stored import file_size
from ..photos.image_set import file_stamp
from ..photos.images import MAX_BYTES, CorruptImage
from .index import offsets_of
from .interface import PackedSource, unreadable
from .open_file import OpenFile
from .rec_index import index_recordio
from .recordio import LENGTH_MASK, NAMES_FILE, PART, RECORDS, holds_only_numbers, parse_record, read_names


class RecordSource(PackedSource):
    """A set of RecordIO records, in one file or in several."""

    has_stored_labels = True
    _names_file: Path | None

    def read(self, row: int, offset: int, size: int, label: int) -> bytes:
        stored_label, image, _ = parse_record(
            self._bytes(size, offset) if size else self._read_corrupt(offset)
        )
        if not size:
            raise CorruptImage("no valid record starts here")
        if label < 0:
            raise CorruptImage(f"its label is {stored_label:g}, not a whole number from 0")
        return image or b""

    def names(self) -> list[str]:
        if not (path := self._names_file):
            return []
        names = read_names(path)
        if self.index.identities.max(initial=0) >= len(names):
            raise InputError(f"{path}: has fewer names than {self.path.name} has labels. Pack the set again.")
        return [names[label] for label in self.index.identities]

    def has_names(self) -> bool:
        return bool(self._names_file and not holds_only_numbers(self._names_file))

    def _read_corrupt(self, offset: int) -> bytes:
        """Read enough of a corrupt record for the parser to name the cause."""
        head = self._bytes(PART.size, offset)
        length = int.from_bytes(head[4:], "little") & LENGTH_MASK
        return self._bytes(PART.size + length, offset) if length < MAX_BYTES else head


class RecordFile(RecordSource):
    def __init__(self, path: Path) -> None:
        super().__init__(path, [path])
        try:
            self._file = OpenFile(path)
        except OSError as error:
            raise unreadable(path, error) from error
        self._load_index(partial(index_recordio, path))
        names = path.with_name(NAMES_FILE)
        self._names_file = names if path.name == RECORDS and names.exists() else None

    def survey(self) -> tuple[bytes, int]:
        return file_stamp(self.path) + file_stamp(self.path.with_suffix(".idx")), file_size(self.path)

    def describe(self, row: int) -> str:
        return f"{self.path}, key {self.index.keys[row]} at offset {offsets_of(self.index.rows[row])}"
