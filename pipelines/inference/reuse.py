"""Stored embeddings that outlast a change to their set, since each is found again by its image's digest."""

import itertools
import logging
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from ..data.formats.interface import READ_THREADS
from ..data.formats.stamps import DIGEST, DigestIndex, short_digest
from ..data.photos.image_set import ImageSet
from ..data.photos.images import CorruptImage
from ..runtime.blocks import Advance, BlockFolder, BlockTable, is_complete
from ..runtime.threads import in_order

log = logging.getLogger(__name__)

DIGESTS = "digests"  # in a table's folder, with the same blocks
READS_PER_TASK = 64

Embed = Callable[[ImageSet, Sequence[range], Advance], Generator[np.ndarray, None, None]]


def embed_what_changed(
    workspace: BlockFolder,
    name: str,
    title: str,
    images: ImageSet,
    blocks: Sequence[range],
    embed: Embed,
    earlier: Iterable[Path],
) -> BlockTable:
    """Return the table of what `embed` gives, with the rows of unchanged images copied from earlier tables.

    `earlier` are the folders of those, which the same `embed` must have filled, if only in part.
    """
    if workspace.is_finished(name, blocks):
        return workspace.streamed(name, title, blocks, partial(embed, images))
    digests = workspace.table(
        f"{name}/{DIGESTS}", "Reading the images", blocks, partial(image_digests, images)
    )
    index, known = _open_earlier(earlier)
    if len(known) and workspace.job.is_main:
        count = sum(int((index.find(block) >= 0).sum()) for block in digests.blocks())
        log.info(
            "%s of %s images are unchanged, and keep their embeddings.", f"{count:,}", f"{len(images):,}"
        )

    def work(own: Sequence[range], advance: Advance) -> Generator[np.ndarray, None, None]:
        if not own:
            return
        places = [index.find(digests.take(block)) for block in own]
        new = [block.start + np.flatnonzero(found < 0) for block, found in zip(own, places, strict=True)]
        edges = itertools.pairwise(itertools.accumulate(map(len, new), initial=0))
        fresh = embed(images.take(np.concatenate(new)), list(itertools.starmap(range, edges)), advance)
        with closing(fresh):
            for found, embedded in zip(places, fresh, strict=True):
                rows = np.zeros((len(found), *embedded.shape[1:]), embedded.dtype)
                rows[found < 0] = embedded
                if len(embedded) < len(rows):
                    rows[found >= 0] = known.take(found[found >= 0])
                yield rows

    return workspace.streamed(name, title, blocks, work)


def image_digests(images: ImageSet, block: range, salt: bytes = b"") -> np.ndarray:
    """Return the digest of each image's file after `salt`, or an empty one if it cannot be read."""

    def digest(at: int) -> bytes:
        try:
            return short_digest(salt + images.read(at))
        except CorruptImage:
            return b""

    return np.fromiter(in_order(digest, block, READ_THREADS, READS_PER_TASK), DIGEST)


def _open_earlier(folders: Iterable[Path]) -> tuple[DigestIndex, BlockTable]:
    """Return the digests and the rows of all blocks that have both."""
    files, digests = [], list[np.ndarray]()
    for folder in folders:
        for file in sorted(folder.glob("[0-9]*.npy")):
            if is_complete(file) and is_complete(folder / DIGESTS / file.name):
                files.append(file)
                digests.append(np.load(folder / DIGESTS / file.name))
    index = DigestIndex(np.concatenate([np.empty(0, DIGEST), *digests]))
    return index, BlockTable(files, list(map(len, digests)))
