"""Checksums of the input files that resumed work depends on."""

import hashlib
import itertools
import os
import stat
from pathlib import Path

from .errors import InputError, explained_read
from .run_files import MODEL_FILE


def checksum(path: Path) -> str:
    """Describe a file, or a run's newest weights, by its contents. Aligned sets store these words."""
    if os.path.isdir(path):  # noqa: PTH112 (a run, which may not have finished)
        path = next(itertools.chain(path.glob(MODEL_FILE), sorted(path.glob("**/manifest.json"))[::-1]), path)
    with explained_read(path):
        if not stat.S_ISREG(path.stat().st_mode):  # it is read twice
            raise InputError(f"{path}: is not a regular file. Save the list in one.")
        return f"a file with SHA-256 {sha256_of(path)[:16]}"


def sha256_of(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
