"""Removing what has lain in svface's cache for too long."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from .files import remove
from .hardware.machine import cache_folder

KEPT_SECONDS = 30 * 86400


def remove_old(paths: Iterable[Path]) -> None:
    """Remove the files and folders among `paths` that have not changed for `KEPT_SECONDS`."""
    with suppress(OSError):
        for path in list(paths):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > KEPT_SECONDS:
                    remove(path)


def expire_embeddings() -> None:
    """Remove old cached embeddings, used or not: they identify people whose photos may be gone."""
    for top in cache_folder().glob("embeddings-*"):
        for folder, folders, files in os.walk(top):
            # Each block goes by its own age. A folder's says nothing of the blocks in it.
            remove_old([Path(folder, name) for name in files] if folders or files else [Path(folder)])
