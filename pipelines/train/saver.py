"""Decides when a checkpoint is due, and whether it is written asynchronously from a copy in host memory."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import monotonic

from ..checkpoints import checkpoint, history
from ..checkpoints.checkpoint import Manifest, PartContents, Progress
from ..checkpoints.snapshot import Snapshots
from ..checkpoints.writer import CheckpointWriter
from ..runtime.errors import SvfaceError
from ..runtime.job import Job
from .settings import RunConfig

log = logging.getLogger(__name__)


class Saver:
    """Saves a run's checkpoints and prunes old ones. All ranks call its methods together, but `close`."""

    def __init__(self, config: RunConfig, progress: Progress, job: Job) -> None:
        self._config, self._progress, self._job = config, progress, job
        retrying = partial(config.storage_patience(job).retry_write_on_outage, config.out)
        self._writer, self._snapshots = CheckpointWriter(job, retrying), Snapshots(job)
        self._step, self._time = progress.step, monotonic()
        self._save_failed = self._told_of_memory = False
        self.on_saved: Callable[[int, Path], None] = lambda step, folder: None
        """Rank 0's writer thread calls it once a checkpoint is complete."""

    @property
    def is_current(self) -> bool:
        """Whether the present step is saved, or is being written."""
        return self._step == self._progress.step and not self._save_failed

    def is_due(self, step: int) -> bool:
        every = self._config.checkpoint.every
        return step // every > self._step // every

    @property
    def is_overdue(self) -> bool:
        """Whether `checkpoint.minutes` have passed by this rank's clock."""
        minutes = self._config.checkpoint.minutes
        return minutes is not None and monotonic() - self._time >= 60 * minutes

    @property
    def failed(self) -> bool:
        """Whether a write has failed on this rank. `wait` raises the cause on all ranks."""
        return self._writer.failed

    def save(self, files: list[PartContents], fingerprint: str, background: bool) -> None:
        """Write a checkpoint of the present step. Once it returns, the tensors in `files` may change."""
        started = monotonic()
        self.wait()
        progress = self._progress.model_copy()
        manifest = Manifest(
            progress=progress,
            config=self._config.model_dump(mode="json"),
            fingerprint=fingerprint,
            world_size=self._job.world_size,
        )
        copies = self._snapshots.take(files) if background else None
        stall = "" if copies is None else f" Training waited for {monotonic() - started:.1f} s of them."
        folder = history.folder_of(self._config.out, progress.step)

        def conclude() -> None:
            self._prune(progress)
            self.on_saved(progress.step, folder)
            log.info("Saved step %d in %.1f s.%s", progress.step, monotonic() - started, stall)

        self._writer.start(folder, manifest, copies or files)
        self._writer.then(conclude)
        self._step, self._save_failed = progress.step, False
        if not background:
            self.wait()
        elif copies is None:
            if not self._told_of_memory:
                log.info(
                    "This node has no memory to spare for a copy of the weights, so saving blocks training."
                )
            self._told_of_memory = True
            self._writer.wait_for_own_files()
        self._time = monotonic()

    def amend(self) -> None:
        """Give the present step's checkpoint the validation that has followed it."""
        progress, folder = self._progress.model_copy(), history.folder_of(self._config.out, self._step)
        self._writer.then(partial(checkpoint.amend, folder, progress))
        self._writer.then(partial(self._prune, progress))

    def wait(self) -> None:
        """Block until the checkpoint that is being written is on disk."""
        try:
            self._writer.wait()
        except SvfaceError:
            folder = history.folder_of(self._config.out, self._step)
            self._save_failed = not self._job.on_main(partial(os.path.exists, folder))  # Path's can raise
            raise

    def close(self) -> None:
        self._writer.close()
        self._snapshots.release()

    def _prune(self, progress: Progress) -> None:
        history.prune_checkpoints(self._config.out, self._config.checkpoint.keep, progress)
