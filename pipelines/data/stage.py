"""`data.stage`: a copy of each training set on the node's local disk, made once and shared by its ranks."""

import errno
import logging
import os
import shutil
from functools import partial
from pathlib import Path

from filelock import FileLock

from ..runtime.errors import InputError
from ..runtime.files import publish
from ..runtime.job import Job
from ..runtime.outages import OUTAGE_SECONDS, Patience, StorageUnavailable
from ..runtime.progress import progress
from .auto_stage import CopyBudget, scratch_for
from .dataset import Dataset
from .formats.index import short_hash
from .formats.interface import Source

log = logging.getLogger(__name__)

AUTO_SHARE = 0.8  # of the free space. A copy that nobody has placed leaves the rest to the node's other jobs


def stage(dataset: Dataset, folder: Path, job: Job, outage_seconds: float = OUTAGE_SECONDS) -> None:
    """On all ranks, make the dataset read from copies under `folder`. A node without room reads the sets."""
    for source in dataset.sources:
        causes = job.on_all(partial(_try_staging, source, folder, job, Patience(outage_seconds, job)))
        if failed := [rank for rank, cause in enumerate(causes) if cause]:
            log.warning(
                "data.stage: %s cannot take a copy of %s on rank %d (%s), so %d of %d ranks read the set "
                "where it is. Free some space there, or choose another folder.",
                folder, source.path, failed[0], causes[failed[0]], len(failed), job.world_size,
            )  # fmt: skip


def stage_automatically(dataset: Dataset, job: Job, outage_seconds: float = OUTAGE_SECONDS) -> None:
    """On all ranks, copy each set on network storage to the node's temporary disk, where that has room.

    The copy is deleted as soon as all ranks have it open, so it goes with the job, however that ends. One
    that is too slow for the job, or meets a stop, is abandoned.
    """
    budget = CopyBudget(job.should_stop)
    for source in dataset.sources:
        folder, patience = scratch_for(source.path), Patience(outage_seconds, job)
        attempt = partial(_try_staging, source, folder, job, patience, budget) if folder else lambda: None
        try:
            if cause := next(filter(None, job.on_all(attempt)), None):
                log.info("data.stage: some nodes read %s where it is (%s).", source.path, cause)
        finally:
            if folder:
                shutil.rmtree(_folder_of_copies(source, folder, temporary=True), ignore_errors=True)


def _folder_of_copies(source: Source, folder: Path, temporary: bool) -> Path:
    name = short_hash(os.fsencode(source.path.resolve())) + "-temporary" * temporary
    return folder / f"svface-{os.getuid()}" / name


def _try_staging(
    source: Source, folder: Path, job: Job, patience: Patience, budget: CopyBudget | None = None
) -> str | None:
    """Make the source read from its copy under `folder`. Return the cause of a failure, if any.

    An automatic copy has a `budget`.
    """
    parent = _folder_of_copies(source, folder, temporary=budget is not None)
    private = parent.parent
    copy = parent / short_hash(source.stamp)
    try:
        private.mkdir(0o700, parents=True, exist_ok=True)  # faces are private, and the disk is shared
        if private.lstat().st_uid != os.getuid():
            return f"{private} is another user's"
        with FileLock(parent.with_suffix(".lock")):
            if copy.exists():
                if source.read_from(copy):
                    return None
                log.warning("data.stage: the copy %s is truncated or unreadable, and is made again.", copy)
            # Also an older state of the set, or a killed copy. A job that still reads it holds it open.
            shutil.rmtree(parent, ignore_errors=True)
            _copy(source, copy, job, patience, budget)
            return None if source.read_from(copy) else "the new copy cannot be read back in full"
    except OSError as error:
        return error.strerror or str(error)


def _copy(source: Source, copy: Path, job: Job, patience: Patience, budget: CopyBudget | None) -> None:
    copy.parent.mkdir()
    if (free := shutil.disk_usage(copy.parent).free) * (AUTO_SHARE if budget else 1) < source.size:
        raise OSError(errno.ENOSPC, f"it needs {source.size:,} bytes, and {free:,} are free")
    log.info("Copying %s to %s.", source.path, copy.parent)
    draft = copy.with_suffix(".partial")
    try:
        with draft.open("wb") as file, progress("Copying (bytes)", source.size, show=job.is_main) as advance:
            pieces = source.contents(patience)
            for piece in budget.limit(pieces, source.size) if budget else pieces:
                advance(file.write(piece))
        patience.retry_on_outage(partial(_require_unchanged, source))
        publish(draft, copy)
    finally:
        draft.unlink(missing_ok=True)


def _require_unchanged(source: Source) -> None:
    stamp, size = source.survey()
    if size < source.size:
        raise StorageUnavailable(f"{source.path}: has only {size:,} of its {source.size:,} bytes now")
    if stamp != source.stamp:
        raise InputError(
            f"{source.path}: changed while it was being copied. Start again once nothing writes to it."
        )
