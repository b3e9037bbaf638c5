"""A model's embeddings of a list of images, computed across ranks and cached."""

import hashlib
import logging
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.crops import Crop, ImageList, fail_on
from ...data.formats.index import cache_folder, file_stamp, remove_unused, short_hash
from ...inference.embed import raw_embeddings
from ...inference.embedder import torch_embedder
from ...inference.extraction import warn_of_sizes
from ...inference.onnx_embedder import onnx_embedder
from ...models.files.digest import weights_digest
from ...models.files.session import is_onnx
from ...models.files.weights import Stored, locate_weights, read_model
from ...models.preprocessing import Overrides
from ...runtime.errors import InputError
from ...runtime.files import atomic
from ...runtime.job import Job
from ...runtime.progress import progress
from .saved_embeddings import move_up

log = logging.getLogger(__name__)

CACHE_VERSION = 1
PART = 512  # consecutive images of a list, which one rank embeds at a time and one file of the cache holds
PARTS_PER_TURN = {"cuda": 16}  # ranks exchange their rows after each turn, and a GPU waits meanwhile
MISSING = "are missing. Restore them, or name their folder with --images."


class _Part(NamedTuple):
    key: str
    """The cache key, which changes when one of the part's images does."""
    places: np.ndarray


class ModelEmbeddings:
    """Every rank makes the same calls, and receives all embeddings."""

    def __init__(
        self,
        model: Path,
        job: Job,
        *,
        flip: bool,
        cache: bool,
        overrides: Overrides | None = None,
        precision: str = "float32",
    ) -> None:
        self._job, self._flip, overrides = job, flip, overrides or Overrides()
        if is_onnx(model):
            embedder, digest = onnx_embedder(model, job.device, overrides, precision), weights_digest(model)
        else:  # a run may save a newer checkpoint while the ranks are starting
            stored = read_model(job.on_main(partial(locate_weights, model))).settled(overrides)
            embedder = torch_embedder(stored.network(), stored.settings, job.device, precision)
            digest = _state_digest(stored)
        self.embedder, self.preprocessing, self.precision = (
            embedder,
            embedder.preprocessing,
            embedder.precision,
        )
        key = short_hash(repr((digest, self.preprocessing, self.precision)).encode())
        self._cache = _open_cache(f"{key}-{'flip' if flip else 'plain'}") if cache else None
        self.dim, self.note = embedder.dim, f"{'With' if flip else 'Without'} flip fusion"

    def raw(self, images: ImageList) -> np.ndarray:
        return self.distractors(images, np.ones(len(images), bool))

    def distractors(self, images: ImageList, wanted: np.ndarray) -> np.ndarray:
        """Unwanted images are embedded too if they exist, so that one cache serves with and without them."""
        job, starts, own = self._job, range(0, len(images), PART), list[_Part]()
        look_up = partial(_look_up, images, wanted, starts[job.rank :: job.world_size], own, job.is_main)
        fail_on([name for names in job.on_all(look_up) for name in names], len(images), images.file, MISSING)

        rows, unusual = np.empty((len(images), self.embedder.dim), np.float32), 0
        with progress("Embedding", len(images), show=job.is_main) as advance:
            step = PARTS_PER_TURN.get(job.device.type, 1)
            for turn in range(0, len(starts[:: job.world_size]), step):
                for done in job.on_all(partial(self._embed_each, images, own[turn : turn + step])):
                    for places, embeddings, odd in done:
                        rows[places], unusual = embeddings, unusual + odd
                        advance(len(places))
        warn_of_sizes(unusual, len(images))
        return rows if wanted.all() else move_up(rows, np.flatnonzero(wanted))

    def _embed_each(self, images: ImageList, parts: list[_Part]) -> list[tuple[np.ndarray, np.ndarray, int]]:
        cached = [self._cached(part) for part in parts]
        fresh = self._embed(images, [part for part, found in zip(parts, cached, strict=True) if not found])
        return [(part.places, *(found or next(fresh))) for part, found in zip(parts, cached, strict=True)]

    def _cached(self, part: _Part) -> tuple[np.ndarray, int] | None:
        if self._cache:
            damaged = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile
            with suppress(*damaged), np.load(self._cache / f"{part.key}.npz") as cached:
                return cached["raw"], int(cached["unusual"])
        return None

    def _embed(self, images: ImageList, parts: list[_Part]) -> Iterator[tuple[np.ndarray, int]]:
        crops = [images.crop(at) for part in parts for at in part.places]
        try:
            raw, unusual = raw_embeddings(self.embedder, crops, flip=self._flip)
        except InputError as error:
            raise InputError(f"{images.file}: {error}") from error
        start = 0
        for part in parts:
            rows, start = slice(start, start + len(part.places)), start + len(part.places)
            found = raw[rows], int(unusual[rows].sum())
            self._keep(part, *found)
            yield found

    def _keep(self, part: _Part, raw: np.ndarray, unusual: int) -> None:
        if self._cache:
            try:
                with atomic(self._cache / f"{part.key}.npz") as draft:
                    np.savez(draft, raw=raw, unusual=unusual)
            except InputError as error:
                log.warning("Embeddings are not cached. %s", error)
                self._cache = None


def _look_up(
    images: ImageList, wanted: np.ndarray, starts: Sequence[int], parts: list[_Part], show: bool
) -> list[str]:
    """Fill `parts` with the images that are there, and name the wanted ones that are not."""
    missing = []
    with progress("Finding images", len(starts), show=show) as advance:
        for start in starts:
            crops = {at: images.crop(at) for at in range(start, min(start + PART, len(images)))}
            stamps = {at: stamp for at, crop in crops.items() if (stamp := _stamp(crop))}
            missing += [crop.name for at, crop in crops.items() if wanted[at] and at not in stamps]
            parts.append(_Part(short_hash(b"\0".join(stamps.values())), np.fromiter(stamps, np.int64)))
            advance(1)
    return missing


def _stamp(crop: Crop) -> bytes:
    if isinstance(crop.source, bytes):
        return hashlib.sha256(crop.source).digest()
    if (stamp := file_stamp(crop.source)) == b"missing":
        return b""
    points = b"" if crop.landmarks is None else crop.landmarks.tobytes()
    return os.fsencode(crop.source.absolute()) + stamp + points


def _state_digest(stored: Stored) -> str:
    digest = hashlib.sha256(stored.settings.model_dump_json().encode())
    for _, value in sorted(stored.state.items()):
        digest.update(value.detach().float().contiguous().numpy().tobytes())
    return digest.hexdigest()


def _open_cache(name: str) -> Path:
    """Also evicts the embeddings of models that have not been evaluated for a while."""
    folder = cache_folder() / f"embeddings-v{CACHE_VERSION}"
    with suppress(OSError):
        os.utime(folder / name)
    remove_unused(folder)
    return folder / name
