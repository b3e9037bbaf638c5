"""Writes a checkpoint in a thread of each rank.

The threads use no collective, which would cross those of training. Each leaves a receipt beside its files,
and rank 0's gives the folder its name once it has them all, whatever the ranks are doing by then.
"""

import os
import queue
import re
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors import SafetensorError

from ..runtime.errors import SvfaceError
from ..runtime.files import publish
from ..runtime.job import Job
from .checkpoint import MANIFEST, Manifest, Part, PartContents, draft_of, manifest_text, write_part

POLL_SECONDS = 0.05
MIN_SECONDS_FOR_OTHER_RANKS = 3
RECEIPT = TypeAdapter(list[Part])


class CheckpointWriter:
    """Writes checkpoints in the background, one at a time.

    All ranks call `start`, and `wait` before the next.
    """

    def __init__(self, job: Job, retrying: Callable[[Callable[[], Any]], Any]) -> None:
        """Set up the thread. `retrying` runs each piece of work, and may repeat it after an outage."""
        self._retrying = retrying
        self._job, self._thread = job, futures.ThreadPoolExecutor(1, "svface-save")
        self._folder, self._seconds_writing = Path(), 0.0
        self._own_write: futures.Future[list[Part]] | None = None
        self._follow_ups: list[futures.Future[None]] = []
        self._all_parts: queue.SimpleQueue[list[Part] | None] = queue.SimpleQueue()

    @property
    def failed(self) -> bool:
        """Whether a write has failed on this rank. `wait` tells all ranks why."""
        return any(each and each.done() and each.exception() for each in (self._own_write, *self._follow_ups))

    def start(self, folder: Path, manifest: Manifest, files: list[PartContents]) -> None:
        """Start writing a checkpoint. The folder appears once all ranks' `files` are on disk."""
        self._folder, self._all_parts = folder, queue.SimpleQueue()
        self._own_write = self._thread.submit(self._retrying, lambda: self._write_own(files))
        parts = cache(self._await_parts)  # a second attempt would find the receipts removed
        self.then(lambda: self._publish(manifest, parts))

    def then(self, work: Callable[[], None]) -> None:
        """Queue work for rank 0's writing thread, which skips it if something has failed."""
        if self._job.is_main:
            self._follow_ups.append(
                self._thread.submit(lambda: None if self.failed else self._retrying(work))
            )

    def wait_for_own_files(self) -> None:
        futures.wait([self._own_write] if self._own_write else [])

    def wait(self) -> None:
        """Wait until the checkpoint is complete.

        If writing has failed on any rank, all raise that error, and no part of the checkpoint is left.
        """
        try:
            if self._own_write:
                # A network file system may be slow to show the receipts.
                self._all_parts.put(
                    [part for own in self._job.on_all(self._own_write.result) for part in own]
                )
            self._job.on_main(lambda: [each.result() for each in self._follow_ups])
        except SvfaceError:
            self._all_parts.put(None)
            futures.wait(self._follow_ups)
            if self._own_write:
                self._job.on_main(lambda: shutil.rmtree(draft_of(self._folder), ignore_errors=True))
            self._own_write, self._follow_ups = None, []
            raise
        self._own_write, self._follow_ups = None, []

    def close(self) -> None:
        """Stop the writing thread.

        It uses no collective. A rank that fails alone ends the job, so it first lets the others finish.
        """
        if self._own_write:
            self.wait_for_own_files()
            deadline = time.monotonic() + max(MIN_SECONDS_FOR_OTHER_RANKS, self._seconds_writing)
            while not (self.failed or os.path.exists(self._folder)) and time.monotonic() < deadline:  # noqa: PTH110
                time.sleep(POLL_SECONDS)
        self._all_parts.put(None)
        self._thread.shutdown()

    def _write_own(self, files: list[PartContents]) -> list[Part]:
        draft, started = draft_of(self._folder), time.monotonic()
        with _writing(self._folder):
            for folder in draft.parent, draft:  # and no further up: a run folder that is gone is away
                folder.mkdir(exist_ok=True)
            parts = [write_part(draft, file) for file in files]
            receipt = self._receipts()[self._job.rank]
            receipt.with_suffix(".partial").write_bytes(RECEIPT.dump_json(parts))
            receipt.with_suffix(".partial").replace(receipt)
        self._seconds_writing = time.monotonic() - started
        return parts

    def _publish(self, manifest: Manifest, all_parts: Callable[[], list[Part]]) -> None:
        draft = draft_of(self._folder)
        with _writing(self._folder):
            parts = all_parts()
            if (self._folder / MANIFEST).exists():  # an outage hid that an earlier attempt had succeeded
                return
            for receipt in self._receipts():
                receipt.unlink(missing_ok=True)
            (draft / MANIFEST).write_text(manifest_text(manifest.model_copy(update={"parts": parts})))
            publish(draft, self._folder)

    def _await_parts(self) -> list[Part]:
        receipts = self._receipts()
        while not set(receipts) <= set(draft_of(self._folder).iterdir()):
            with suppress(queue.Empty):
                if (parts := self._all_parts.get(timeout=POLL_SECONDS)) is None:
                    raise SvfaceError(f"{self._folder}: another rank has not written its part.")
                return parts
        return [part for receipt in receipts for part in RECEIPT.validate_json(receipt.read_bytes())]

    def _receipts(self) -> list[Path]:
        return [draft_of(self._folder) / f"rank-{rank}.json" for rank in range(self._job.world_size)]


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        code = re.search(r"\(os error (\d+)\)", str(error))  # safetensors has it only in its text
        raise SvfaceError(
            f"{folder}: cannot be written ({error}). Older checkpoints are intact. "
            "Free some space or check the file system, and run the same command again."
        ) from (OSError(int(code[1]), os.strerror(int(code[1]))) if code else error)
