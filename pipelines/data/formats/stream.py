"""A set in shards, read once from start to end. That is the only way to read gzipped tars and Parquet."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

from ...runtime.outages import Patience
from ...runtime.progress import tracked
from ...runtime.threads import in_order_within
from ..photos.images import DECODERS, CorruptImage, check_header
from .interface import unreadable
from .parquet import parquet_samples
from .samples import Labels, ShardSample
from .shards import Shards
from .webdataset import tar_samples

T = TypeVar("T")

BYTES_AT_ONCE = 128 << 20


class Stream:
    """The samples of all shards in turn. `labels` and `notes` are complete once they have been read."""

    def __init__(self, shards: Shards, title: str, patience: Patience, as_names: bool = False) -> None:
        self.shards, self._title, self._patience = shards, title, patience
        self._labellings: dict[str, Path] = {}
        self.labels, self._notes, self._other_endings = Labels(as_names), dict[str, None](), Counter[str]()

    def __iter__(self) -> Iterator[tuple[ShardSample, int]]:
        return self.labels.numbered(self._samples())

    def with_names(self) -> "Stream":
        """Return a new pass over the shards, in which all labels are names."""
        return Stream(self.shards, self._title, self._patience, as_names=True)

    def decoded(self, work: Callable[[ShardSample, int], T]) -> Iterator[T]:
        """Apply `work` to each sample and its label in threads, but to few at once if they are large."""
        sized = ((labelled, _bytes_to_decode(labelled[0].image)) for labelled in self)
        return in_order_within(BYTES_AT_ONCE, lambda labelled: work(*labelled), sized, DECODERS)

    def describe(self, sample: ShardSample) -> str:
        return f"{self.shards.files[sample.shard]}, {sample.name}"

    def notes(self) -> list[str]:
        others = ", ".join(
            f"{n:,} .{end}" if end else f"{n:,} without an ending"
            for end, n in self._other_endings.most_common(5)
        )
        return [
            *self._notes,
            *[f"members that are neither images nor labels are not used: {others}"] * bool(others),
        ]

    def _samples(self) -> Iterator[ShardSample]:
        files = self.shards.files
        for number, file in tracked(enumerate(files), f"{self._title} (shards)", len(files)):
            begin = partial(self._shard_samples, number, file)
            yield from _resuming_after_outages(file, begin, self._patience)

    def _shard_samples(self, number: int, file: Path) -> Iterator[ShardSample]:
        def note(text: str) -> None:
            self._notes[text if file == self.shards.path else f"{file.name}: {text}"] = None

        if self.shards.are_parquet:
            yield from parquet_samples(file, number, note, self._labellings)
        else:
            yield from tar_samples(file, number, note, others := Counter[str]())
            self._other_endings += others


def _bytes_to_decode(encoded: bytes) -> int:
    """Return the size of a file and of two copies of its pixels."""
    try:
        return len(encoded) + 2 * 3 * math.prod(check_header(encoded))
    except CorruptImage:
        return len(encoded)


def _resuming_after_outages(
    file: Path, begin: Callable[[], Iterator[ShardSample]], patience: Patience
) -> Iterator[ShardSample]:
    """Yield a shard's samples. After an outage it is read again, up to where it broke off."""
    done, samples = 0, begin()

    def take() -> ShardSample | None:
        nonlocal samples
        try:
            if not done:
                file.stat()
            return next(samples, None)
        except OSError as error:
            samples = islice(begin(), done, None)
            raise unreadable(file, error, was_there=not file.is_symlink()) from error

    while sample := patience.retry_on_outage(take):
        done += 1
        yield sample
