"""The samples of a WebDataset shard: members such as KEY.jpg, each with its label in KEY.cls."""

import gzip
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from ...runtime.errors import InputError
from ..photos.images import MAX_BYTES, is_image_name
from .samples import MAX_LABEL_BYTES, Fault, ShardSample
from .shards import is_gzipped
from .tar_members import Member, members

BUFFER = 1 << 20
MAX_WAITING_BYTES = 1 << 30
FIELD = re.compile(r"(?<=[^/])\.[A-Za-z_]+$")  # as in 0.image.jpg and 0.label.cls
UNLABELLED = (
    "A WebDataset sample is KEY.jpg with its label in KEY.cls. Unpack an archive of one folder per identity."
)


def tar_samples(
    file: Path, shard: int, note: Callable[[str], None], other_endings: Counter[str]
) -> Iterator[ShardSample]:
    """Yield a shard's samples as they become complete. An image and its label need not be neighbours."""
    images, labels, waiting_bytes = dict[str, Member](), dict[str, Member](), 0
    has_labels, neighbour = False, ""
    for member in _members(file, note):
        key, _, ending = member.name.rpartition(".")
        if member.name.rpartition("/")[2].startswith("."):
            continue
        if ending.lower() == "cls":
            has_labels, labels[key] = True, member._replace(data=member.data[: MAX_LABEL_BYTES + 1])
        elif is_image_name(member.name):
            if key in images:
                yield _sample(shard, earlier := images.pop(key), None)
                waiting_bytes -= len(earlier.data)
            images[key] = member
            waiting_bytes += len(member.data)
        else:
            other_endings[ending.lower() if key and "/" not in ending else ""] += 1
            continue
        # Members that differ in a field's name are one sample only as neighbours, since keys can hold dots.
        pairs = (
            [(key, key), (key, neighbour), (neighbour, key)]
            if FIELD.sub("", key) == FIELD.sub("", neighbour)
            else [(key, key)]
        )
        for image, label in pairs:
            if image in images and label in labels:
                waiting_bytes -= len(images[image].data)
                yield _sample(shard, images.pop(image), labels.pop(label))
        neighbour = key
        if waiting_bytes > MAX_WAITING_BYTES:
            remedy = "Write it with `tar --sort=name`." if has_labels else UNLABELLED
            raise InputError(
                f"{file}: over {MAX_WAITING_BYTES >> 30} GiB of images have no label near. {remedy}"
            )
    if images and not has_labels:
        note(f"has no .cls member. {UNLABELLED.rstrip('.')}")
    yield from (_sample(shard, image, None) for image in images.values())
    yield from (
        ShardSample(shard, each.name, each.offset, b"", None, Fault.NO_IMAGE) for each in labels.values()
    )


def _sample(shard: int, image: Member, label: Member | None) -> ShardSample:
    fault, text = Fault.NONE, label and label.data.decode("utf-8-sig", "surrogateescape").strip()
    if image.is_link or (label and label.is_link):
        fault = Fault.LINK
    elif image.size > MAX_BYTES:
        fault = Fault.TOO_LARGE
    elif label and label.size > MAX_LABEL_BYTES:
        fault = Fault.BAD_LABEL
    elif any(each and len(each.data) < each.size for each in (image, label)):
        fault = Fault.CUT
    return ShardSample(shard, image.name, image.offset, image.data, text, fault)


def _members(file: Path, note: Callable[[str], None]) -> Iterator[Member]:
    with gzip.open(file) if is_gzipped(file) else file.open("rb", buffering=BUFFER) as archive:
        try:
            yield from members(archive.read, MAX_BYTES, note)
        except EOFError:
            note("is cut short, and the samples after the cut are lost")
        except (gzip.BadGzipFile, zlib.error) as error:
            note(f"is corrupt ({error}). Some of its samples are lost or damaged, so fetch it again")
