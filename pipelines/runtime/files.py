"""Writes that become visible only when whole."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError

DRAFT_STEM = 55  # characters of up to four bytes, so that a draft's name fits wherever its target's does


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a hidden path beside `target`; the file or folder made there becomes `target` at the end.

    After any failure nothing is left behind and an older `target` is untouched.
    """
    target = target.resolve()
    draft = target.with_name(f".{target.stem[:DRAFT_STEM]}.{uuid.uuid4().hex[:8]}.partial{target.suffix}")
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            publish(draft, target)
        finally:
            if draft.is_dir():
                shutil.rmtree(draft)
            else:
                draft.unlink(missing_ok=True)


def require_unused(folder: Path) -> None:
    with writing(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder}: already exists. Choose a new or empty folder.")


def drafts_of(target: Path) -> list[Path]:
    """What `atomic` has under way, or left behind when its process was killed."""
    return list(
        target.parent.glob(f".{glob.escape(target.stem[:DRAFT_STEM])}.????????.partial{target.suffix}")
    )


def publish(draft: Path, target: Path) -> None:
    """Rename a file or a flat folder, after its bytes have reached the disk."""
    if draft.is_dir():
        for path in draft.iterdir():
            sync(path)
    sync(draft)
    draft.replace(target)
    sync(target.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Explain a failure to write `target`."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{target}: cannot be written ({error.strerror or error}). "
            "Check the path, its permissions and the free space."
        ) from error
