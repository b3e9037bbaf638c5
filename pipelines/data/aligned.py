"""The layout of a set that `svface align` writes: RecordIO in parts, and a manifest.

docs/alignment.md describes it. Every later release must open what this one writes.
"""

import json
import os
from pathlib import Path

from pydantic import BaseModel

from ..runtime.errors import InputError

VERSION = 1
MANIFEST, PARTS, UNFINISHED = "aligned.json", "parts", ".aligning"


class Manifest(BaseModel):
    version: int = VERSION
    images: int
    identities: int
    skipped: dict[str, int]
    """Photos by reason."""
    recipe: dict[str, str]
    """The options and files that decided the crops."""
    plan: str
    """A digest of the photos' paths, people and given landmarks."""
    part_sizes: list[int]


def part_file(folder: Path, part: int) -> Path:
    return folder / PARTS / f"{part:06}.rec"


def whole_parts(folder: Path, manifest: Manifest) -> list[Path]:
    parts = [part_file(folder, part) for part in range(len(manifest.part_sizes))]
    for part, size in zip(parts, manifest.part_sizes, strict=True):
        if not os.access(part, os.R_OK) or part.stat().st_size != size:
            raise InputError(
                f"{part}: is missing, unreadable or not of its {size:,} bytes. "
                "Copy the set again, or align into a new folder."
            )
    return parts


def is_aligned_set(folder: Path) -> bool:
    return os.path.lexists(folder / MANIFEST) or os.path.lexists(folder / UNFINISHED)


def read_manifest(folder: Path) -> Manifest:
    if not os.path.lexists(folder / MANIFEST):
        raise InputError(f"{folder}: its alignment has not finished. Run the same `svface align` again.")
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
        if stored["version"] > VERSION:
            raise InputError(f"{folder}: was aligned by a newer svface. Upgrade svface.")
        return Manifest.model_validate(stored)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder / MANIFEST}: is damaged or cannot be read. Restore it, or align again."
        ) from error
