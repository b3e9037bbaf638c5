"""Embeddings from a file, used instead of a model in an evaluation."""

import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from ...data.photos.image_set import ImageSet
from ...data.photos.names import plain_path, tail
from ...inference.extraction import move_up
from ...inference.quality import MIN_QUALITY
from ...runtime.errors import InputError


class SavedEmbeddings:
    """An .npz file with the arrays `paths` and `embeddings`, as `svface embed` writes it."""

    note = "Saved embeddings, as they are"

    def __init__(self, file: Path) -> None:
        self._file = file
        remedy = "Give an .npz file with `paths` and as many `embeddings`, as `svface embed` writes."
        if file.suffix.lower() == ".npy":
            raise InputError(f"{file}: is a bare array. {remedy}")
        try:
            with np.load(file) as stored:
                self._rows = np.ascontiguousarray(stored["embeddings"], np.float32)
                paths = stored["paths"].astype(str).ravel() if "paths" in stored else None
                quality = stored["quality"] if "quality" in stored else np.ones(len(self._rows))
                self._is_poor = quality.reshape(len(self._rows)) < MIN_QUALITY
        except (OSError, ValueError, KeyError, TypeError, EOFError, MemoryError, zipfile.BadZipFile) as error:
            raise InputError(f"{file}: cannot be read ({error}). {remedy}") from error
        self._paths = None if paths is None else [plain_path(str(path)) for path in paths]
        if self._rows.ndim != 2 or (paths is not None and len(paths) != len(self._rows)):
            raise InputError(f"{file}: its embeddings have the shape {self._rows.shape}. {remedy}")
        self.dim = self._rows.shape[1]

    def raw(self, images: ImageSet, mentions: Sequence[int] | np.ndarray = ()) -> np.ndarray:
        """Return each image's row. For a .bin, `mentions` has the image at each place in it."""
        if len(mentions) and self._paths is None:
            return self._rows[
                self._valid(images, np.arange(len(images)), self._by_position(images, mentions))
            ]
        return self._rows[self._find(images, np.arange(len(images)))]

    def at_hand(self, images: ImageSet) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the saved rows of the images, which of those rows are poor, and which images have one."""
        paths = set(self._paths or ())
        found = np.array([plain_path(name) in paths for name in images.names()])
        found |= not found.any()  # under other names, all must be there
        rows = self._find(images, np.flatnonzero(found))
        return self._rows[rows], self._is_poor[rows], found

    def distractors(self, images: ImageSet, wanted: np.ndarray) -> np.ndarray:
        """Return the wanted rows in any order.

        They overwrite the file's rows in memory, so ask for them last.
        """
        return move_up(self._rows, np.sort(self._find(images, np.flatnonzero(wanted))))

    def _find(self, images: ImageSet, places: np.ndarray) -> np.ndarray:
        return self._valid(images, places, self._by_name(images, places))

    def _valid(self, images: ImageSet, places: np.ndarray, rows: np.ndarray) -> np.ndarray:
        squares = np.einsum("ij,ij->i", self._rows, self._rows)[rows]
        if not (valid := np.isfinite(squares) & (squares > 0)).all():
            name = images.describe(int(places[valid.argmin()]))
            raise InputError(f"{self._file}: the embedding of {name} is zero or not finite. Embed it again.")
        return rows

    def _by_position(self, images: ImageSet, mentions: Sequence[int] | np.ndarray) -> np.ndarray:
        if len(self._rows) != len(mentions):
            raise InputError(
                f"{images.path}: gives its images no names. Give a model, or an .npz file with no `paths` "
                f"and {len(mentions):,} `embeddings` in its order."
            )
        return np.unique(mentions, return_index=True)[1]

    def _by_name(self, images: ImageSet, places: np.ndarray) -> np.ndarray:
        if (paths := self._paths) is None:
            raise InputError(
                f"{self._file}: has no `paths` to find the images of {images.path} by. Add them."
            )

        @cache
        def by_tail(depth: int) -> dict[str, list[int]]:
            rows = defaultdict(list)
            for row, path in enumerate(paths):
                rows[tail(path, depth)].append(row)
            return rows

        def candidates(name: str) -> Iterator[list[int] | None]:
            """Yield the rows whose paths end as `name` does. They may start further up, or further down."""
            depth = name.count("/") + 1
            yield by_tail(depth).get(tail(name, depth))
            yield from (by_tail(depth).get(tail(name, fewer)) for fewer in range(depth - 1, 0, -1))

        rows, problems = [], []
        for name in (plain_path(images.name(at)) for at in places):
            found = next(filter(None, candidates(name)), [])
            found = [row for row in found if paths[row] == name] or found
            rows += found[:1]
            if len(found) != 1:
                twice = " and ".join(paths[row] for row in found[:2])
                problems.append(f"{name}: fits both {twice}" if found else f"{name}: is missing")
        images.refuse(problems, f"have no one embedding in {self._file}. Embed them too.")
        if len(np.unique(rows)) < len(rows):
            raise InputError(
                f"{self._file}: its paths are too short to tell the images of {images.path} apart. "
                "Embed a folder further up."
            )
        return np.array(rows)
