"""Where an evaluation gets embeddings: from a model, across ranks and through a cache, or from a file."""

import hashlib
import logging
import os
import shutil
import time
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from ..data.index import KEPT_SECONDS, cache_folder, file_stamp, short_hash
from ..evaluate.crops import Crop, ImageList, fail_on
from ..evaluate.image_lists import tail
from ..export.weights import read_model
from ..runtime.errors import InputError
from ..runtime.files import atomic
from ..runtime.job import Job
from ..runtime.progress import progress
from .embed import open_embedder, raw_embeddings, warn_of_sizes

log = logging.getLogger(__name__)

CACHE_VERSION = 1
PART = 512  # images that one rank embeds at a time, and one file of the cache holds
MISSING = "Restore them, or name their folder with --images."


class SavedEmbeddings:
    """An .npz file with the arrays `paths` and `embeddings`, as `svface embed` writes it."""

    note = "Saved embeddings, as they are"

    def __init__(self, file: Path) -> None:
        self._file = file
        remedy = "Give an .npz file with `paths` and as many `embeddings`, as `svface embed` writes."
        try:
            with np.load(file) as stored:
                self._rows = np.ascontiguousarray(stored["embeddings"], np.float32)
                self._paths = stored["paths"].astype(str).ravel().tolist() if "paths" in stored else None
        except (OSError, ValueError, KeyError, TypeError, EOFError, MemoryError, zipfile.BadZipFile) as error:
            raise InputError(f"{file}: cannot be read ({error}). {remedy}") from error
        if self._rows.ndim != 2 or (self._paths is not None and len(self._paths) != len(self._rows)):
            raise InputError(f"{file}: its embeddings have the shape {self._rows.shape}. {remedy}")

    def raw(self, images: ImageList) -> np.ndarray:
        rows = self._rows[self._by_name(images)] if images.names else self._by_position(images)
        if not (sound := np.isfinite(norms := np.einsum("ij,ij->i", rows, rows)) & (norms > 0)).all():
            name = images.crop(int(sound.argmin())).name
            raise InputError(f"{self._file}: the embedding of {name} is zero or not finite. Embed it again.")
        return rows

    def _by_position(self, images: ImageList) -> np.ndarray:
        if self._paths is not None or len(self._rows) != len(images.mentions):
            raise InputError(
                f"{images.file}: gives its images no names. Give a model, or an .npz file with no `paths` "
                f"and {len(images.mentions):,} `embeddings` in its order."
            )
        return self._rows[np.unique(images.mentions, return_index=True)[1]]

    def _by_name(self, images: ImageList) -> list[int]:
        """A saved path may start further up than a listed one, or further down."""
        if self._paths is None:
            raise InputError(
                f"{self._file}: has no `paths` to find the images of {images.file} by. Add them."
            )
        by_depth: dict[int, dict[str, list[int]]] = {}
        deepest, rows, problems = max((path.count("/") for path in self._paths), default=0) + 1, [], []
        for name in images.names:
            depth = min(name.count("/") + 1, deepest)
            if depth not in by_depth:
                by_depth[depth] = {}
                for row, path in enumerate(self._paths):
                    by_depth[depth].setdefault(tail(path, depth), []).append(row)
            found = by_depth[depth].get(tail(name, depth), [])
            found = [row for row in found if self._paths[row] == name] or found
            rows += found[:1]
            if len(found) != 1:
                twice = " and ".join(self._paths[row] for row in found[:2])
                problems.append(f"{name}: fits both {twice}" if found else f"{name}: is missing")
        fail_on(problems, len(images), images.file, f"have no one embedding in {self._file}. Embed them too.")
        if len(set(rows)) < len(rows):
            raise InputError(
                f"{self._file}: its paths are too short to tell the images of {images.file} apart. "
                "Embed a folder further up."
            )
        return rows


class ModelEmbeddings:
    """All ranks call it alike, and each gets every row."""

    def __init__(self, model: Path, job: Job, *, flip: bool, cache: bool) -> None:
        self._job, self._flip = job, flip
        self._embedder = open_embedder(model, job.device)
        self._cache = _open_cache(f"{_digest(model)}-{'flip' if flip else 'plain'}") if cache else None
        self.note = f"{'With' if flip else 'Without'} flip fusion"

    def raw(self, images: ImageList) -> np.ndarray:
        job = self._job
        parts = [range(start, min(start + PART, len(images))) for start in range(0, len(images), PART)]
        own = parts[job.rank :: job.world_size]
        keys: dict[range, str] = {}
        missing = job.on_all(partial(_look_up, images, own, keys, show=job.is_main))
        fail_on(
            [name for each in missing for name in each], len(images), images.file, f"are missing. {MISSING}"
        )

        rows, unusual = np.empty((len(images), self._embedder.dim), np.float32), 0
        with progress("Embedding", len(images), show=job.is_main) as advance:
            for first in range(0, len(parts), job.world_size):
                turn = parts[first : first + job.world_size]
                mine = turn[job.rank] if job.rank < len(turn) else range(0)
                done = job.on_all(partial(self._part, images, mine, keys.get(mine)))
                for part, (embeddings, odd) in zip(turn, done, strict=False):
                    rows[part.start : part.stop], unusual = embeddings, unusual + odd
                    advance(len(part))
        warn_of_sizes(unusual, len(images))
        return rows

    def _part(self, images: ImageList, part: range, key: str | None) -> tuple[np.ndarray, int]:
        file = self._cache / f"{key}.npz" if self._cache and key else None
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            if file:
                with np.load(file) as cached:
                    return cached["raw"], int(cached["unusual"])
        try:
            raw, unusual = raw_embeddings(self._embedder, [images.crop(at) for at in part], flip=self._flip)
        except InputError as error:
            raise InputError(f"{images.file}: {error}") from error
        if file:
            try:
                with atomic(file) as draft:
                    np.savez(draft, raw=raw, unusual=unusual)
            except InputError as error:
                log.warning("Embeddings are not cached. %s", error)
                self._cache = None
        return raw, unusual


def open_source(model: Path, job: Job, *, flip: bool, cache: bool) -> SavedEmbeddings | ModelEmbeddings:
    if model.suffix.lower() != ".npz":
        return ModelEmbeddings(model, job, flip=flip, cache=cache)
    if not flip:
        raise InputError("--no-flip: saved embeddings are used as they are. Drop it, or give a model.")
    return SavedEmbeddings(model)


def _look_up(images: ImageList, parts: Sequence[range], keys: dict[range, str], show: bool) -> list[str]:
    """Name the missing images, and give each part a key that changes when one of its images does."""
    missing = []
    with progress("Finding images", sum(map(len, parts)), show=show) as advance:
        for part in parts:
            stamps = [(crop.name, _stamp(crop)) for crop in map(images.crop, part)]
            missing += [name for name, stamp in stamps if not stamp]
            keys[part] = short_hash(b"\0".join(stamp for _, stamp in stamps))
            advance(len(part))
    return missing


def _stamp(crop: Crop) -> bytes:
    if isinstance(crop.source, bytes):
        return hashlib.sha256(crop.source).digest()
    if (stamp := file_stamp(crop.source)) == b"missing":
        return b""
    points = b"" if crop.landmarks is None else crop.landmarks.tobytes()
    return os.fsencode(crop.source.absolute()) + stamp + points


def _digest(model: Path) -> str:
    digest = hashlib.sha256()
    if model.suffix.lower() == ".onnx" and model.is_file():
        with model.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(file_stamp(model.with_name(f"{model.name}.data")))
    else:
        stored = read_model(model)
        digest.update(stored.settings.model_dump_json().encode())
        for _, value in sorted(stored.state.items()):
            digest.update(value.detach().float().contiguous().numpy().tobytes())
    return digest.hexdigest()[:24]


def _open_cache(name: str) -> Path:
    """Embeddings of models that were not scored for a while make way."""
    shelf = cache_folder() / f"embeddings-v{CACHE_VERSION}"
    with suppress(OSError):
        os.utime(shelf / name)
    with suppress(OSError):
        for other in list(shelf.iterdir()):
            if time.time() - other.stat().st_mtime > KEPT_SECONDS:
                shutil.rmtree(other, ignore_errors=True)
    return shelf / name
