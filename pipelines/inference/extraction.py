"""Feature extraction: image files to embeddings, with the reason for each image that gives none."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ..data.named_images import NamedImage
from ..data.photos.images import CorruptImage
from ..detect.detector import Detector
from ..detect.stream import in_batches, read_photo, working_threads
from ..runtime.hardware.device import choose_device
from ..runtime.threads import batched
from .cropping import UNREADABLE, Portrait, Skip, crop_files
from .embedder import Embedder

log = logging.getLogger(__name__)

READERS = 4


@dataclass
class Extracted:
    embeddings: np.ndarray
    """An L2-normalised row for each image that is not skipped, in their order."""
    names: list[str] = field(default_factory=list)
    """Of those rows."""
    skipped: dict[int, tuple[str, Skip]] = field(default_factory=dict)
    """The name and the cause, by the image's position."""
    turned: int = 0
    doubtful: list[str] = field(default_factory=list)
    """Photos that were taken as they are, but may not be upright."""
    crowded: list[str] = field(default_factory=list)
    """Photos that show other faces beside the main one."""
    unusual: int = 0
    """Crops of a size that aligned ones do not have."""

    @property
    def found(self) -> np.ndarray:
        """Whether each image has a row."""
        found = np.ones(len(self.names) + len(self.skipped), bool)
        found[list(self.skipped)] = False
        return found


def extract(
    embedder: Embedder,
    images: Iterable[NamedImage],
    count: int,
    detector: Detector | None,
    *,
    flip: bool,
    advance: Callable[[int], None] = lambda _: None,
) -> Extracted:
    """Embed the main face of each of `count` photos or, without a detector, each aligned crop."""
    result, done = Extracted(np.empty((count, embedder.dim), np.float32)), 0

    def read(batch: list[NamedImage]) -> Iterator[tuple[str, np.ndarray | Portrait | Skip]]:
        files = [image.read for image in batch]
        found = crop_files(detector, files, embedder.side) if detector else map(_decoded, files)
        return zip((image.name for image in batch), found, strict=True)

    def crops() -> Iterator[np.ndarray]:
        threads = working_threads(choose_device()) if detector else READERS
        for position, (name, found) in enumerate(in_batches(read, images, threads)):
            advance(1)
            if isinstance(found, Skip):
                result.skipped[position] = name, found
                continue
            result.names.append(name)
            if isinstance(found, Portrait):
                result.turned += found.face.turn != 0
                result.doubtful += [name] * found.face.doubtful
                result.crowded += [name] * (found.face.faces > 1)
                yield found.crop
            else:
                result.unusual += found.shape[:2] not in embedder.usual_sizes
                yield found

    # Batches are formed after the skips, so that a GPU sees one shape.
    for raw in embedder.stream(map(embedder.stacked, batched(crops(), embedder.batch)), flip=flip):
        rows, done = slice(done, done + len(raw)), done + len(raw)
        result.embeddings[rows] = embedder.unit(embedder.checked(raw, result.names[rows]))
    result.embeddings = result.embeddings[:done]
    return result


def warn_of_sizes(unusual: int, total: int) -> None:
    if unusual:
        text = "%d of %d images have an unusual size and were resized. They should be aligned face crops."
        log.warning(text, unusual, total)


def warn_of_doubtful(names: list[str]) -> None:
    if names:
        text = "%d photo(s) may not be upright, and were taken as they are: %s"
        log.warning(text, len(names), examples(names))


def examples(names: list[str]) -> str:
    return ", ".join(names[:3]) + ", ..." * (len(names) > 3)


def _decoded(read: Callable[[], bytes]) -> np.ndarray | Skip:
    found = read_photo(read)
    return Skip(UNREADABLE, str(found)) if isinstance(found, CorruptImage) else found
