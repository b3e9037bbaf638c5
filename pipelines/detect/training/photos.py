"""The labelled photos of a detector's run: which are held out, how often each is drawn, and their pixels."""

import hashlib
import math
import os
from collections.abc import Callable
from itertools import compress

import numpy as np

from ...data.photos.images import decode_image, halved, read_image_file
from ...runtime.errors import InputError
from ...runtime.outages import require_still_there
from ..labels import LabelledPhoto, read_labels, require_photos
from .config import PhotoSettings

SMALLEST_LEVEL = 128


class Photos:
    """A detector's training and held-out photos. `usable` picks the photos that the network can learn from.

    If the data `was_there` earlier, a missing file raises `StorageUnavailable`.
    """

    def __init__(
        self,
        settings: PhotoSettings,
        usable: Callable[[LabelledPhoto], bool] = lambda _: True,
        *,
        was_there: bool = False,
    ) -> None:
        self.training: list[LabelledPhoto] = []
        self.held_out: dict[str, list[LabelledPhoto]] = {}
        digest, weights = hashlib.sha256(), []
        for number, file in enumerate(settings.train):
            if was_there:
                require_still_there([file])
            photos = read_labels(file, settings.images[number] if settings.images else None)
            if was_there:
                require_still_there(photo.path for photo in photos)
            require_photos([photo.path for photo in photos], "data.images")
            for photo in photos:
                digest.update(os.fsencode(photo.path.name) + b"".join(part.tobytes() for part in photo[1:]))
            kept, held_out = _hold_out(photos, settings.holdout)
            kept = list(filter(usable, kept))
            if not any((~photo.ignored).any() for photo in kept):
                raise InputError(f"{file}: has no face that this network can learn from. Give other labels.")
            self.training += kept
            self.held_out[f"held_out_{number + 1}" if number else "held_out"] = held_out
            weights += [settings.shares[number] / len(kept) if settings.shares else 1.0] * len(kept)
        self.fingerprint = digest.hexdigest()
        self._bounds = np.cumsum(weights) / sum(weights)
        self._cache: dict[int, list[np.ndarray]] = {}
        self._room = settings.cache_mb * 2**20

    def draw(self, chance: float) -> int:
        """Return the index of the training photo that a random number in [0, 1) selects."""
        return int(self._bounds[:-1].searchsorted(chance, "right"))

    def pyramid(self, index: int) -> list[np.ndarray]:
        """Return a photo's image pyramid. Photos are drawn at random, so the cache never evicts one.

        Raises `StorageUnavailable` in an outage.
        """
        if levels := self._cache.get(index):
            return levels
        levels = [decode_image(read_image_file(self.training[index].path, was_there=True))]
        while min(levels[-1].shape[:2]) >= SMALLEST_LEVEL:
            levels.append(halved(levels[-1]))
        if (size := sum(level.nbytes for level in levels)) <= self._room:
            self._cache[index] = levels
            self._room -= size
        return levels


def _hold_out(photos: list[LabelledPhoto], share: float) -> tuple[list[LabelledPhoto], list[LabelledPhoto]]:
    """Split photos into kept and held-out ones. Those are evenly spaced, since label files sort by event."""
    held = [math.floor((index + 1) * share) > math.floor(index * share) for index in range(len(photos))]
    return list(compress(photos, (not each for each in held))), list(compress(photos, held))
