"""`svface embed`: an archive of the embeddings of photos or of aligned crops."""

import logging
import os
import zipfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from .. import __version__
from ..data.formats.sources import holds_records
from ..data.formats.stamps import DIGEST, DigestIndex
from ..data.open_images import open_photos
from ..data.photos.image_set import ImageSet
from ..runtime.blocks import one_by_one
from ..runtime.errors import OVERWRITE, InputError
from ..runtime.files import atomic
from ..runtime.job import Job
from .extraction import Embeddings, Extractor, embed_images, examples, move_up, refuse_collapse
from .opening import embedding_key
from .options import ModelChoice
from .passes import cache_until_done, require_readable, run_pass
from .recognizer import open_pipeline
from .reuse import image_digests

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Embedded:
    path: Path
    images: int
    dim: int
    skipped: list[str] = field(default_factory=list)
    """Each photo or record that gave no face, with the cause."""
    left_out: list[str] = field(default_factory=list)
    """The files that are not images, counted by kind."""
    turned: int = 0
    """Photos that lay on their side or upside down."""
    doubtful: list[str] = field(default_factory=list)
    """Photos that were embedded as they are, but may not be upright."""
    preprocessing: str = ""
    poor: list[str] = field(default_factory=list)
    """Each photo that was embedded although its face is too poor for a verdict, with the cause."""


def embed(
    model: ModelChoice,
    path: Path,
    out: Path,
    root: Path | None = None,
    job: Job | None = None,
    overwrite: bool = False,
) -> Embedded:
    """Write the arrays `paths`, unit `embeddings`, `quality` and `digests`.

    Unchanged images keep the rows that `out` has. `root` is where a list's paths start.
    """
    if out.suffix.lower() != ".npz":
        raise InputError(f"{out}: embeddings are written as a NumPy archive. End the name in .npz.")
    job = job or Job.without_torch()
    pipeline, images = open_pipeline(model, job), open_photos(path, job, root, crops=not model.detector)
    if not overwrite:
        job.on_main(partial(_require_photos_at_hand, out, images))
    embedder, has_detector = pipeline.embedder, bool(model.detector) and not images.are_crops
    extractor = Extractor(embedder, pipeline.detector, model.flip, rates=True)
    if images.are_crops and model.detector:
        log.info("%s holds aligned crops, so no detector runs.", path)
    key = embedding_key(embedder, model.flip, model.detector, pipeline.detector)
    cache_of_work = cache_until_done(images, "embed", lambda: key)
    with cache_of_work as cache, job.failing_together(), ExitStack() as written:
        # The file is opened first: a bad `out` must fail early.
        draft = written.enter_context(atomic(out, [root, *images.sources()])) if job.is_main else None
        digests = _digests(images, key, job)
        is_kept, stored = _unchanged(out, digests, embedder.dim) if job.is_main else (np.empty(0, bool), [])
        is_kept = job.on_main(lambda: is_kept)
        new = images.take(np.flatnonzero(~is_kept))
        if not has_detector and os.path.isdir(path) and not holds_records(path):  # noqa: PTH112
            require_readable(new, job, "Remove or replace them.")  # which a user cannot do to a record
        found = embed_images(extractor, new, job, cache, main_only=True)
        if reuses := len(new) < len(images):
            found = _joined(found, images, is_kept, stored)
        found.require_some(detected=has_detector)
        if draft:
            refuse_collapse(embedder, found, pipeline.model)
            found.warn(embedder)
            # To normalise a stored row again would change its last bit.
            _write(found, move_up(found.raw, found.found) if reuses else found.unit(), digests, draft)
    skipped = [f"{path / images.name(at)}: {skip}" for at, skip in found.skipped().items()]
    return Embedded(
        out, len(found.found), embedder.dim, skipped, list(images.notes), int(found.facts["turned"].sum()),
        found.names_with("doubtful"), str(embedder.preprocessing),
        [f"{images.name(at)}: {skip.detail}" for at, skip in found.poor().items()],
    )  # fmt: skip


def _stored(out: Path, name: str) -> np.ndarray:
    """Return one array of an earlier archive, or an empty one."""
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(out) as archive:
        return archive[name]
    return np.empty(0)


def _unchanged(out: Path, digests: np.ndarray, dim: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return which images have an undamaged row in an earlier archive, and their embeddings and quality."""
    known, *arrays = (_stored(out, name) for name in ("digests", "embeddings", "quality"))
    fits = [each.shape for each in arrays] == [(len(known), dim), known.shape]
    places = DigestIndex((known if fits else known[:0]).astype(DIGEST)).find(digests)
    return places >= 0, [each[places[places >= 0]] for each in arrays if fits]


def _digests(images: ImageSet, key: object, job: Job) -> np.ndarray:
    """Return for each image a digest of all that its row depends on."""
    if key is None:
        return np.zeros(len(images), DIGEST)
    salt = ascii((key, images.are_crops, __version__)).encode()
    work = one_by_one(partial(image_digests, images, salt=salt))
    return np.concatenate([digests for _, digests in run_pass(images, job, "Reading the images", work)])


def _joined(new: Embeddings, images: ImageSet, is_kept: np.ndarray, stored: list[np.ndarray]) -> Embeddings:
    """Return the whole set's unit embeddings. Only rank 0 has the `stored` ones, and gives them up."""
    raw, facts = np.zeros((len(images), new.raw.shape[1]), np.float32), np.zeros(len(images), new.facts.dtype)
    facts[~is_kept] = new.facts
    if stored:
        log.info("%s of %s images are unchanged, and keep their embeddings.", is_kept.sum(), len(images))
        raw[np.flatnonzero(~is_kept)[new.found]] = new.unit()
        raw[is_kept], facts["rating"]["quality"][is_kept] = stored
        stored.clear()
    return Embeddings(images, raw, facts)


def _write(found: Embeddings, unit: np.ndarray, digests: np.ndarray, path: Path) -> None:
    paths, facts = np.array(list(map(found.images.name, found.found))), found.facts[found.found]
    # An image with a remark gets no digest, so that a later run embeds it again and repeats the remark.
    has_remark = facts["turned"] | facts["doubtful"] | (facts["rating"]["cause"] != 0)
    digests, quality = np.where(has_remark, b"", digests[found.found]), facts["rating"]["quality"]
    with path.open("wb") as file:
        np.savez(file, paths=paths, embeddings=unit, quality=quality, digests=digests)


def _require_photos_at_hand(out: Path, images: ImageSet) -> None:
    """Refuse to replace the embeddings of other photos, which may be all that is left of those."""
    earlier = set(_stored(out, "paths").tolist())
    if earlier and (lost := earlier.difference(images.names())):
        raise InputError(
            f"{out}: has the embeddings of {len(lost):,} images that are not in {images.path} "
            f"({examples(sorted(lost))}). They would be lost. {OVERWRITE}"
        )
