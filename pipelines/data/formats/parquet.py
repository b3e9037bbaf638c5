"""The samples of a Parquet file, as Hugging Face's `datasets` stores images."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...runtime.errors import InputError, first_line
from ...runtime.libraries import is_installed
from ..photos.images import MAX_BYTES
from .samples import MAX_LABEL_BYTES, Fault, ShardSample

IMAGE_COLUMNS = "image", "img", "jpg", "jpeg", "png", "webp"
LABEL_COLUMNS = "identity", "label", "labels", "cls"
ROWS_AT_ONCE, BUFFER = 64, 1 << 20
REPEATING = {"PLAIN_DICTIONARY", "RLE_DICTIONARY", "DELTA_BYTE_ARRAY"}  # encodings that share bytes
MOST_EXPANSION = 20  # of a large column by decompression. Image files hardly shrink, and bitmaps a few times


def parquet_samples(
    file: Path, shard: int, note: Callable[[str], None], labellings: dict[str, Path]
) -> Iterator[ShardSample]:
    """Yield a shard's rows. `labellings` collects how the shards label theirs, which must be one way."""
    if not is_installed("pyarrow"):
        raise InputError(f"{file}: Parquet needs pyarrow. Run `pip install pyarrow`.")
    import pyarrow.parquet

    row = 0
    with file.open("rb") as opened:
        try:
            # By default it would hold a whole row group, which can be the whole file.
            table = pyarrow.parquet.ParquetFile(opened, buffer_size=BUFFER, pre_buffer=False)
            columns = _columns(file, table.schema_arrow, note if shard == 0 else lambda _: None)
            names = _class_names(table.schema_arrow, columns[1])
            is_text = str(table.schema_arrow.field(columns[1]).type).endswith(("string", "binary"))
            labellings.setdefault(
                f"{'text' if names or is_text else 'numbers'} in `{columns[1].lower()}`", file
            )
            if len(labellings) > 1:
                ways = ", and ".join(f"{each.name} by {way}" for way, each in labellings.items())
                raise InputError(
                    f"{file.parent}: its shards label their rows in different ways ({ways}), so one person "
                    "could have two labels. Pack them as separate sets, or give them the same column."
                )
            rows = _rows_at_once(file, table.metadata, columns)
            for batch in table.iter_batches(rows, columns=columns, use_threads=False):
                for image, label in zip(*(_values(batch[name]) for name in columns), strict=True):
                    yield _sample(shard, row, image, label, names)
                    row += 1
        except (pyarrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None):  # the storage's, and not the file's
                raise
            cause = first_line(error).rstrip(".")
            note(f"is cut short or corrupt, and its rows from {row:,} on are lost ({cause})")


def _rows_at_once(file: Path, metadata: Any, columns: list[str]) -> int:
    """Return how many rows fit in memory for certain, and refuse a file that unpacks beyond all measure.

    A dictionary stores a repeated value once, so each row may be as large as its whole column.
    """
    largest = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            if column.path_in_schema.partition(".")[0] not in columns:
                continue
            size = column.total_uncompressed_size
            if size > max(MAX_BYTES, MOST_EXPANSION * column.total_compressed_size):
                raise InputError(
                    f"{file}: {column.total_compressed_size:,} bytes of `{column.path_in_schema}` unpack to "
                    f"{size:,}, over the limit of {MAX_BYTES >> 20} MiB, as no images do. Check its origin."
                )
            if REPEATING.intersection(column.encodings):
                largest = max(largest, size)
    return max(1, min(ROWS_AT_ONCE, MAX_BYTES // 4 // largest))


def _values(column: Any) -> list[Any]:
    """Return a column's values, with text as its bytes, since that need not be the UTF-8 it should be."""
    return (column.cast("large_binary") if str(column.type).endswith("string") else column).to_pylist()


def _sample(shard: int, row: int, image: Any, label: Any, names: list[str]) -> ShardSample:
    encoded = image["bytes"] if isinstance(image, dict) else image
    if isinstance(label, int) and 0 <= label < len(names):
        label = names[label]
    fault = Fault.NO_IMAGE if not encoded else Fault.TOO_LARGE if len(encoded) > MAX_BYTES else Fault.NONE
    if not encoded and isinstance(image, dict) and image.get("path"):
        fault = Fault.PATH_ONLY
    if isinstance(label, bytes):
        label = label.decode(errors="surrogateescape")
    text = None if label is None else str(label).strip()[: MAX_LABEL_BYTES + 1]
    return ShardSample(shard, f"row {row}", 0, encoded or b"", text, fault, is_named=bool(names))


def _columns(file: Path, schema: Any, note: Callable[[str], None]) -> list[str]:
    """Return the names of the columns with the image and with the label."""
    import pyarrow

    def holds_bytes(kind: Any) -> bool:
        if pyarrow.types.is_struct(kind):
            return any(field.name == "bytes" and holds_bytes(field.type) for field in kind)
        return kind in (pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary_view())

    binary = [field.name for field in schema if holds_bytes(field.type)]
    scalar = [field.name for field in schema if not pyarrow.types.is_nested(field.type)]
    labels = [name for wanted in LABEL_COLUMNS for name in scalar if name.lower() == wanted]
    images = [name for name in binary if name.lower() in IMAGE_COLUMNS] or sorted(set(binary) - set(labels))
    if len(images) != 1 or not labels:
        raise InputError(
            f"{file}: needs one column `image` with the files' bytes, and one named `label` or `identity`. "
            f"It has {', '.join(f'{field.name} ({field.type})' for field in list(schema)[:12])}."
        )
    if len(labels) > 1:
        note(f"the column `{labels[0]}` names the identities, and `{labels[1]}` is not used")
    return [images[0], labels[0]]


def _class_names(schema: Any, column: str) -> list[str]:
    """Return the names of a ClassLabel, if they tell its classes apart."""
    with suppress(KeyError, TypeError, ValueError):
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        return list(map(str, names)) if len(set(names)) == len(names) else []
    return []
