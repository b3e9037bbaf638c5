"""A run's checkpoints: which one to load, and which to keep."""

import logging
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..runtime.errors import InputError
from ..runtime.files import numbered_names, writing
from ..runtime.job import Job
from ..runtime.run_files import BEST, CHECKPOINTS
from .checkpoint import MANIFEST, Checkpoint, Damaged, Manifest, Progress, draft_of

log = logging.getLogger(__name__)


def folder_of(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:09}"


def best_checkpoint(run: Path, progress: Progress) -> Checkpoint | None:
    """Open the checkpoint with the best validation for its export, unless there is none or it is lost."""
    if not progress.best:
        return None
    try:
        best = Checkpoint.open_verified(folder_of(run, progress.best.step))
    except Damaged as cause:
        log.warning("The best model, of step %d, is not exported: %s.", progress.best.step, cause)
        return None
    scores = ", ".join(f"{name} {score:.4f}" for name, score in progress.best.val.items())
    where = (
        f"Its model goes to {run / BEST}" if owns_best(run) else f"Remove {run / BEST} to get its model there"
    )
    log.info("Step %d validated best (%s). %s.", progress.best.step, scores, where)
    return best


def owns_best(run: Path) -> bool:
    """Return whether a run may use its best/, which it may not if the user has a link or a file there."""
    return not (os.path.islink(run / BEST) or os.path.isfile(run / BEST))  # noqa: PTH113, PTH114 (Path's can raise)


def saved(run: Path) -> list[Path]:
    """Return the folders of a run's checkpoints, the newest first."""
    return sorted((run / CHECKPOINTS).glob("step-" + "[0-9]" * 9), reverse=True)


def newest_manifest(run: Path) -> Manifest | None:
    """Return the manifest of the newest checkpoint that has a readable one. It calls no collective."""
    for folder in saved(run):
        with suppress(InputError):  # the trainer explains it
            return Checkpoint.open(folder).manifest
    return None


def newest_valid(run: Path, rows: range, job: Job) -> tuple[Checkpoint | None, list[Path]]:
    """Return the newest checkpoint that all ranks can load, or None, and the damaged ones after it."""
    folders, causes = job.on_main(partial(saved, run)), []
    for index, folder in enumerate(folders):
        try:
            checkpoint = job.on_main(partial(Checkpoint.open, folder))
            job.on_all(partial(checkpoint.verify, rows))
        except Damaged as cause:
            causes.append(str(cause))
        else:
            for text in causes:
                log.warning("A checkpoint is damaged: %s. Using the older %s.", text, folder.name)
            return checkpoint, folders[:index]
    if causes:
        raise InputError(
            f"{run}: has no valid checkpoint ({causes[0]}). Restore one, or train in another folder."
        )
    return None, []


def set_aside(folders: Iterable[Path]) -> None:
    """Keep damaged checkpoints for inspection, under names that the run will not need again."""
    for folder in folders:
        with writing(folder):
            names = numbered_names(folder.with_name(f"{folder.name}.damaged"))
            folder.rename(next(name for name in names if not name.exists()))


def prune_checkpoints(run: Path, keep: int, progress: Progress) -> None:
    """Remove what killed runs left half done, and all checkpoints but the newest and the best."""
    for draft in run.glob("checkpoints/.step-*.partial"):
        shutil.rmtree(draft, ignore_errors=True)
    bests = [*progress.earlier_bests, *([progress.best.step] if progress.best else [])]
    protected = {folder_of(run, step) for step in bests}
    for folder in saved(run)[keep:]:
        if folder not in protected:
            with writing(folder):
                hidden = folder.rename(draft_of(folder))  # it must not be seen half removed
            shutil.rmtree(hidden, ignore_errors=True)


def checkpoint_in(path: Path) -> Checkpoint:
    """Open a checkpoint, or a run's newest valid one, for reading its network."""
    if (path / MANIFEST).exists():
        try:
            return Checkpoint.open_verified(path)
        except Damaged as cause:
            raise InputError(f"{path}: is damaged ({cause}). Give another checkpoint.") from cause
    checkpoint, _ = newest_valid(path, range(0), Job.without_torch())
    if checkpoint is None:
        raise InputError(f"{path}: holds no model and no checkpoint. Give a run folder or an exported model.")
    log.warning("%s has not finished: using its checkpoint %s.", path, checkpoint.folder.name)
    return checkpoint
