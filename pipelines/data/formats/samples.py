"""The samples of a set in shards: what can be wrong with one, and how its label names an identity."""

import itertools
import re
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from ..photos.images import MAX_BYTES, CorruptImage
from .recordio import MAX_LABEL

DECIDING_SAMPLES, DECIDING_BYTES = 1000, 64 << 20
MAX_LABEL_BYTES = 255
WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,18})(\.0*)?")
NO_NAME = re.compile(r"-[0-9.]+|nan|NaN|")
NO_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # control characters, and bytes that are no UTF-8
NOT_UTF8 = re.compile(r"[\ud800-\udfff]")


class Fault(IntEnum):
    """What is wrong with a sample. Cached indexes store these numbers."""

    NONE = 0
    NO_LABEL = 1
    BAD_LABEL = 2
    NO_IMAGE = 3
    CUT = 4
    TOO_LARGE = 5
    LINK = 6
    BAD_NAME = 7
    PATH_ONLY = 8
    NOT_UTF8 = 9

    def raise_if_any(self) -> None:
        if self:
            raise CorruptImage(CAUSES[self])


CAUSES = {
    Fault.NO_LABEL: "it has no label",
    Fault.BAD_LABEL: "its label is not a whole number from 0",
    Fault.NO_IMAGE: "it has a label but no image",
    Fault.CUT: "the shard ends before the sample does",
    Fault.TOO_LARGE: f"the image is over the limit of {MAX_BYTES >> 20} MiB",
    Fault.LINK: "it is a link, and not a file",
    Fault.BAD_NAME: f"its label is negative, NaN, or no name of up to {MAX_LABEL_BYTES} bytes",
    Fault.PATH_ONLY: "it holds the image's path and not its bytes. Export the set with its images embedded",
    Fault.NOT_UTF8: "its label is not UTF-8 text",
}


class ShardSample(NamedTuple):
    shard: int
    name: str
    """The name of its member in a tar, or its row in a table."""
    offset: int
    """Where the image starts in the uncompressed tar."""
    image: bytes
    label: str | None
    fault: Fault = Fault.NONE
    is_named: bool = False
    """Whether its file declares the labels to be names."""


class Labels:
    """Numbers the samples' labels. If most of the first ones are no numbers, all are taken for names."""

    def __init__(self, are_names: bool = False) -> None:
        self.names: dict[str, int] = {}
        self.are_names = are_names

    def numbered(self, samples: Iterable[ShardSample]) -> Iterator[tuple[ShardSample, int]]:
        """Yield each sample with its label's number, or with a fault and -1."""
        remaining, first, size = iter(samples), [], 0
        for sample in itertools.islice(remaining, DECIDING_SAMPLES):
            first.append(sample)
            if (size := size + len(sample.image)) > DECIDING_BYTES:
                break
        texts = [sample.label for sample in first if sample.label and not NO_NAME.fullmatch(sample.label)]
        self.are_names |= any(sample.is_named for sample in first)
        self.are_names |= sum(not 0 <= _whole_number(text) <= MAX_LABEL for text in texts) > len(texts) / 2
        for sample in itertools.chain(first, remaining):
            if sample.fault or not sample.label:
                yield sample._replace(fault=sample.fault or Fault.NO_LABEL), -1
            elif (number := self._number_of(sample.label)) < 0:
                fault = Fault.BAD_NAME if self.are_names else Fault.BAD_LABEL
                yield sample._replace(fault=Fault.NOT_UTF8 if NOT_UTF8.search(sample.label) else fault), -1
            else:
                yield sample, number

    def _number_of(self, label: str) -> int:
        if not self.are_names:
            return _whole_number(label)
        is_name = len(label) <= MAX_LABEL_BYTES and not NO_TEXT.search(label) and not NO_NAME.fullmatch(label)
        return self.names.setdefault(label, len(self.names)) if is_name else -1


def _whole_number(label: str) -> int:
    return int(match[1]) if (match := WHOLE_NUMBER.fullmatch(label)) else -1
