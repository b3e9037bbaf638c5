"""cleaned.json: what a cleaning was given, what it decided, and which decisions its set was written from."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel

from ...runtime.checksum import sha256_of
from ...runtime.errors import explained_read
from ...runtime.files import atomic
from ...runtime.stored import is_absent, read_stored

VERSION = 1
MANIFEST, DECISIONS_FILE, REVIEW_FILE = "cleaned.json", "decisions.csv", "review.html"
SAME_MODEL = 0.999  # the cosine of two signatures; half precision stays above it


class Embedding(BaseModel):
    """All that the embeddings depend on."""

    data: str
    """The sets' fingerprints."""
    model: list[float]
    """The model's embedding of a fixed pattern."""
    flip: bool
    names: str | None = None
    """A digest of the images' names, which decisions go by. Release 0.1 stored none."""

    def differences_in_model(self, then: Self) -> str:
        """Return in words how `then` was embedded otherwise, or nothing."""
        is_same = len(then.model) == len(self.model) and np.dot(self.model, then.model) >= SAME_MODEL
        found = ["another model or preprocessing"] * (not is_same)
        return " and ".join(found + ["another --no-flip"] * (then.flip != self.flip))

    def differences_in_data(self, then: Self) -> str:
        """Return in words how the images of `then` differ, or nothing."""
        if then.data != self.data:
            return "other images or labels"
        return "" if then.names in (None, self.names) else "images under other names"


class DecisionInputs(BaseModel):
    """All else that the decisions depend on."""

    against: list[str]
    """The benchmarks' fingerprints."""
    thresholds: dict[str, float]


class StoredThreshold(BaseModel):
    cosine: float | None
    """None if its step is off."""
    far: float | None
    given: bool


class Decided(BaseModel):
    """What the deciding stage was given, and a summary of what it found."""

    settings: DecisionInputs
    digest: str
    """The SHA-256 of decisions.csv as svface wrote it."""
    rows: int
    counts: dict[str, int]
    thresholds: dict[str, StoredThreshold]
    tar: float | None
    warnings: list[str]


class Applied(BaseModel):
    """The set as it was written from decisions.csv."""

    digest: str
    """The SHA-256 of decisions.csv as it was applied."""
    images: int
    identities: int


class CleanedManifest(BaseModel):
    version: int = VERSION
    embedding: Embedding
    decided: Decided | None = None
    applied: Applied | None = None
    left_after_erasing: str | None = None
    """A `keys_digest` of the images that `svface forget` has left, for which the decisions still hold."""

    def save(self, out: Path) -> None:
        with atomic(out / MANIFEST) as draft:
            draft.write_text(self.model_dump_json())


def read_manifest(out: Path) -> CleanedManifest | None:
    if is_absent(file := out / MANIFEST):
        return None
    return read_stored(
        file, "cleaned set", VERSION, CleanedManifest.model_validate, "Clean into a new folder."
    )


def keys_digest(keys: Iterable[str]) -> str:
    """Return a digest of images' names that does not depend on their order."""
    return f"{sum(int.from_bytes(hashlib.sha256(os.fsencode(key)).digest()) for key in keys):x}"


def digest_of(file: Path) -> str | None:
    with explained_read(file, "Check its permissions."):
        return None if is_absent(file) else sha256_of(file)
