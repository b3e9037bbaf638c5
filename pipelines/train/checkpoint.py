"""Checkpoints: safetensors files and a manifest, written by all ranks and loadable by any number of them.

docs/training.md describes the format. Every later release must open what this one writes.
"""

import logging
import shutil
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..runtime.errors import InputError, SvfaceError
from ..runtime.files import publish, sync
from ..runtime.job import Job
from .task import TaskState

log = logging.getLogger(__name__)

FORMAT = 1
MANIFEST, NETWORK, OPTIMIZER, SHARED = "manifest.json", "backbone", "optimizer", "shared"
MAX_FILE_BYTES = 256 << 20
HEADER_BYTES = 4096


class Progress(BaseModel):
    """Where a run stands. The sample order follows from `samples` alone."""

    step: int = 0
    samples: int = 0
    skipped: int = 0
    broken: int = 0
    loss: float | None = None
    val: dict[str, float] = {}


class Part(BaseModel):
    """One safetensors file."""

    name: str
    crc32: int
    rows: tuple[int, int] | None = None


class Versioned(BaseModel):
    format: int


class Manifest(Versioned):
    progress: Progress
    config: dict[str, Any]
    fingerprint: str
    world_size: int
    parts: list[Part] = []


class Damaged(InputError):
    """A checkpoint's files are not what was written."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        try:
            text = (folder / MANIFEST).read_bytes()
            if (version := Versioned.model_validate_json(text).format) > FORMAT:
                raise InputError(
                    f"{folder}: has format {version}, and this svface reads {FORMAT}. Upgrade svface."
                )
            checkpoint = cls(folder, Manifest.model_validate_json(text))
        except (FileNotFoundError, ValidationError) as error:
            raise Damaged(f"{folder / MANIFEST} is missing or cannot be parsed") from error
        except OSError as error:
            raise InputError(
                f"{folder / MANIFEST}: cannot be read ({error.strerror}). Check its access."
            ) from error
        return checkpoint

    def verify(self, rows: range) -> None:
        """Check every file that a rank with these rows reads."""
        for part in self.manifest.parts:
            if part.rows is None or _overlap(part.rows, rows):
                path = _file(self.folder, part.name)
                try:
                    if _crc32(path) != part.crc32:
                        raise Damaged(f"{path} does not match its checksum")
                except FileNotFoundError as error:
                    raise Damaged(f"{path} is missing") from error
                except OSError as error:
                    raise InputError(
                        f"{path}: cannot be read ({error.strerror}). Check its access."
                    ) from error

    def read(self, name: str) -> dict[str, Tensor]:
        return load_file(_file(self.folder, name))

    def fill(self, state: TaskState) -> None:
        """Load this rank's rows in place, one file at a time."""
        for part in self.manifest.parts:
            if part.rows and (common := _overlap(part.rows, state.rows)):
                theirs = slice(common.start - part.rows[0], common.stop - part.rows[0])
                ours = slice(common.start - state.rows.start, common.stop - state.rows.start)
                with safe_open(_file(self.folder, part.name), "pt") as file:
                    for name, table in state.sharded.items():
                        table[ours] = file.get_slice(name)[theirs]


def save(
    run: Path, manifest: Manifest, whole: dict[str, dict[str, Tensor]], state: TaskState, job: Job
) -> None:
    """Rank 0 writes the files in `whole`, and each rank its rows. The folder appears once all are on disk."""
    target = run / "checkpoints" / f"step-{manifest.progress.step:09}"
    draft = target.with_name(f".{target.name}.partial")

    def write_own() -> list[Part]:
        row_bytes = sum(table.shape[1:].numel() * table.itemsize for table in state.sharded.values())
        each = max(1, (MAX_FILE_BYTES - HEADER_BYTES) // max(1, row_bytes))
        parts = [_write(draft, name, tensors) for name, tensors in whole.items() if job.is_main]
        for at in range(0, len(state.rows), each):
            rows = state.rows[at : at + each]
            tables = {name: table[at : at + each] for name, table in state.sharded.items()}
            parts.append(
                _write(draft, f"rows-{rows.start:09}-{rows.stop:09}", tables, (rows.start, rows.stop))
            )
        return parts

    def finish(parts: list[Part]) -> None:
        (draft / MANIFEST).write_text(manifest.model_copy(update={"parts": parts}).model_dump_json(indent=1))
        publish(draft, target)

    def guarded(work: Any) -> Any:
        try:
            return work()
        except (OSError, SafetensorError) as error:
            raise SvfaceError(
                f"{target}: cannot be written ({error}). Older checkpoints are intact. "
                "Free some space or check the file system, and run the same command again."
            ) from error

    try:
        job.on_main(partial(guarded, partial(draft.mkdir, parents=True)))
        parts = [part for own in job.on_all(partial(guarded, write_own)) for part in own]
        job.on_main(partial(guarded, partial(finish, parts)))
    except SvfaceError:
        job.on_main(partial(shutil.rmtree, draft, ignore_errors=True))
        raise


def tidy(run: Path, keep: int) -> None:
    """Remove all but the newest checkpoints, and what killed runs left half done."""
    for folder in saved(run)[keep:]:
        folder.rename(folder.with_name(f".{folder.name}.old.partial"))  # it must not be seen half removed
    for draft in (run / "checkpoints").glob(".step-*.partial"):
        shutil.rmtree(draft, ignore_errors=True)


def saved(run: Path) -> list[Path]:
    """Newest first."""
    return sorted((run / "checkpoints").glob("step-" + "[0-9]" * 9), reverse=True)


def newest_sound(run: Path, rows: range, job: Job) -> tuple[Checkpoint | None, list[Path]]:
    """The newest checkpoint that all ranks can load, if there is any, and the damaged ones after it."""
    folders, causes = job.on_main(partial(saved, run)), []
    for index, folder in enumerate(folders):
        try:
            checkpoint = job.on_main(partial(Checkpoint.open, folder))
            job.on_all(partial(checkpoint.verify, rows))
        except Damaged as cause:
            causes.append(str(cause))
        else:
            for text in causes:
                log.warning("%s: using the older %s.", text, folder.name)
            return checkpoint, folders[:index]
    if causes:
        raise InputError(
            f"{run}: has no sound checkpoint ({causes[0]}). Restore one, or train in another folder."
        )
    return None, []


def set_aside(folders: Iterable[Path]) -> None:
    """Keep damaged checkpoints for inspection, under names that the run will not need again."""
    for folder in folders:
        aside = folder.with_name(f"{folder.name}.damaged")
        with suppress(FileNotFoundError):
            shutil.rmtree(aside)
        folder.rename(aside)


def load_backbone(run: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The network's state and the config in a run's newest sound checkpoint."""
    checkpoint, _ = newest_sound(run, range(0), Job())
    if checkpoint is None:
        raise InputError(f"{run}: holds no model and no checkpoint. Give a run folder or an exported model.")
    return checkpoint.read(NETWORK), checkpoint.manifest.config


def _write(folder: Path, name: str, tensors: dict[str, Tensor], rows: tuple[int, int] | None = None) -> Part:
    path = _file(folder, name)
    save_file({key: value.detach().cpu().contiguous() for key, value in tensors.items()}, path)
    path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask, and hides files from the group
    sync(path)  # here, because on a network file system rank 0 cannot flush another node's writes
    return Part(name=name, crc32=_crc32(path), rows=rows)


def _file(folder: Path, name: str) -> Path:
    return folder / f"{Path(name).name}.safetensors"


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _overlap(first: tuple[int, int], second: range) -> range:
    return range(max(first[0], second.start), min(first[1], second.stop))
