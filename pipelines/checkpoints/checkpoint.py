"""A checkpoint: safetensors files and a manifest, written by all ranks and loadable by any number of them.

docs/training.md describes the format. Every later release must open what this one writes.
"""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import BaseModel, model_validator
from safetensors import safe_open

from ..runtime.errors import InputError
from ..runtime.files import atomic, sync
from ..runtime.job import Job
from ..runtime.stored import refuse_newer

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

FORMAT = 1
MANIFEST, NETWORK, OPTIMIZER, SHARED = "manifest.json", "backbone", "optimizer", "shared"
MAX_FILE_BYTES = 256 << 20
HEADER_BYTES = 4096
ROUNDING = 1e-9  # by which two sums of the same scores can differ


class Best(BaseModel):
    """The validation with the highest mean score so far."""

    step: int
    val: dict[str, float]
    inputs: str | None = None
    """A digest of the validation sets. Earlier releases stored none."""


class Unlogged(BaseModel):
    """A step that was saved before its validation or its line of metrics. A resumed run makes up for both."""

    line: dict[str, Any]
    validating: bool


class SetSummary(BaseModel):
    """One of a run's training sets, told without its path. The counts leave out excluded identities."""

    digest: str
    images: int
    identities: int


class Progress(BaseModel):
    """Where a run stands. The sample order follows from `samples` alone."""

    step: int = 0
    samples: int = 0
    skipped: int = 0
    broken: int = 0
    collapsed: int = 0
    """The steps in a row, up to this one, whose embeddings had collapsed."""
    loss: float | None = None
    val: dict[str, float] = {}
    best: Best | None = None
    stale: int = 0
    """The validations in a row that have not beaten the best, without those that `record` was told lag."""
    ended_early: bool = False
    """`train.patience` ended the run at this step."""
    earlier_bests: list[int] = []
    """The steps that were the best when the validation sets changed. Their checkpoints are kept too."""
    inherited: bool = False
    """It started from pretrained weights. The config cannot tell: a resumed run may drop those keys."""
    parent: str | None = None
    """The digest of those weights. It is empty if the config named none, and None where it is unknown."""
    teacher: str | None = None
    """The digest of the teacher's weights."""
    sets: list[SetSummary] = []
    schedule_batch: int | None = None
    """The batch that the run began with, in whose steps its schedule is given."""
    schedule_offset: int = 0
    """What the schedule adds to `samples`, for a run that changed its batch while schedules counted steps."""
    unlogged: Unlogged | None = None

    def record(self, scores: dict[str, float], lags: bool = False, inputs: str | None = None) -> bool:
        """Note a validation, and return whether it is the best. Scores on other `inputs` do not compete.

        One that equals the best takes its place, but is stale all the same. One that `lags` is never stale.
        """
        self.val, rival = scores, self.best.val if self.best and self.best.inputs == inputs else {}
        gain = sum(scores.values()) - sum(rival.values()) if rival.keys() == scores.keys() else math.inf
        self.stale = 0 if lags or not scores or gain > ROUNDING else self.stale + 1
        if not scores or gain < 0:
            return False
        if self.best and rival.keys() != scores.keys():
            self.earlier_bests = sorted({*self.earlier_bests, self.best.step})
        self.best = Best(step=self.step, val=scores, inputs=inputs)
        return True


class Part(BaseModel):
    """One safetensors file."""

    name: str
    crc32: int
    rows: tuple[int, int] | None = None


class Manifest(BaseModel):
    """A checkpoint's manifest.json: the run's progress and config, and the list of files."""

    format: int = FORMAT
    progress: Progress
    config: dict[str, Any]
    fingerprint: str
    world_size: int
    parts: list[Part] = []

    @property
    def classes(self) -> int:
        """The number of rows in the head."""
        return max((part.rows[1] for part in self.parts if part.rows), default=0)

    @model_validator(mode="after")
    def _fill_in_schedule_batch(self) -> Self:
        """Fill in `schedule_batch` where it is missing: such a run counted steps of its saved batch."""
        progress, batch = self.progress, self.config.get("train", {}).get("batch")
        if batch and progress.schedule_batch is None:
            progress.schedule_batch = batch
            progress.schedule_offset = progress.step * batch - progress.samples
        return self


class Damaged(InputError):
    """A checkpoint's files are not what was written."""


class TaskState(NamedTuple):
    """What a checkpoint holds besides the network and its optimiser."""

    shared: dict[str, Tensor]
    """The same on every rank."""
    rows: range
    """This rank's part of the tables in `sharded`."""
    sharded: dict[str, Tensor]
    """The live tensors, with an entry for each of `rows`. Loading fills them in place."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder with its manifest, opened for reading."""

    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> Checkpoint:
        """Read a checkpoint's manifest, and check its checksum and format."""
        path = folder / MANIFEST
        with _reading(path):
            text = path.read_bytes()
        try:
            fields = json.loads(text)
            if fields.pop("crc32") != _fields_crc32(fields):
                raise Damaged(f"{path} does not match its checksum")
            refuse_newer(folder, "checkpoint", fields["format"], FORMAT)
            return cls(folder, Manifest.model_validate(fields))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged(f"{path} cannot be parsed") from error

    @classmethod
    def open_verified(cls, folder: Path) -> Checkpoint:
        """Open a checkpoint, and check all its files but the head's rows."""
        checkpoint = cls.open(folder)
        checkpoint.verify(range(0))
        return checkpoint

    def verify(self, rows: range) -> None:
        """Check every file that a rank with these rows reads, and that they hold each of the rows once."""
        held = sorted(
            (each.start, each.stop)
            for part in self.manifest.parts
            if (each := _overlap(part.rows or (0, 0), rows))
        )
        starts, stops = [start for start, _ in held], [stop for _, stop in held]
        for expected, start in zip([rows.start, *stops], [*starts, rows.stop], strict=True):
            if start != expected:
                fault = "lacks" if start > expected else "repeats"
                low, high = sorted((start, expected))
                raise Damaged(f"{self.folder} {fault} rows {low:,} to {high - 1:,} of the head")
        for part in self.manifest.parts:
            if part.rows is None or _overlap(part.rows, rows):
                self._checked_file(part)

    def file(self, name: str) -> Path:
        return _file(self.folder, name)

    def _checked_file(self, part: Part) -> Path:
        with _reading(path := self.file(part.name)):
            if _crc32(path) != part.crc32:
                raise Damaged(f"{path} does not match its checksum")
        return path

    def read(self, name: str) -> dict[str, Tensor]:
        from safetensors.torch import load_file  # reading only the manifest needs no torch

        return load_file(self.file(name))

    def fill(self, state: TaskState) -> None:
        """Load this rank's rows in place, one file at a time, converted to each table's type."""
        for part in self.manifest.parts:
            if part.rows and (common := _overlap(part.rows, state.rows)):
                theirs = slice(common.start - part.rows[0], common.stop - part.rows[0])
                ours = slice(common.start - state.rows.start, common.stop - state.rows.start)
                with safe_open(self.file(part.name), "pt") as file:
                    for name, table in state.sharded.items():
                        table[ours] = file.get_slice(name)[theirs]

    def copy_centers(self, rows: np.ndarray, centers: Tensor) -> None:
        """Set `centers[i]` to the head's row `rows[i]`, with its deferred updates applied, unless that is -1.

        It checks and reads one file at a time, and only those that hold such a row.
        """
        ring = self.read(SHARED).get("ring")
        for part in self.manifest.parts:
            start, stop = part.rows or (0, 0)
            if not len(ours := ((rows >= start) & (rows < stop)).nonzero()[0]):
                continue
            theirs = rows[ours] - start
            with safe_open(self._checked_file(part), "pt") as file:
                found = file.get_tensor("weight")[theirs].float()
                if ring is not None:
                    factors = ring[file.get_tensor("last")[theirs] % len(ring), 0].float()
                    found.mul_(factors[:, :1]).addcmul_(
                        file.get_tensor("momentum_buffer")[theirs], factors[:, 1:]
                    )
            centers[ours] = found.to(centers)


class PartContents(NamedTuple):
    """The name and tensors of one file that is to be written."""

    name: str
    tensors: dict[str, Tensor]
    rows: tuple[int, int] | None = None


def own_files(whole: dict[str, dict[str, Tensor]], state: TaskState, job: Job) -> list[PartContents]:
    """List the files that this rank writes, as views of the live tensors.

    Each rank writes its rows, and rank 0 also the files in `whole`.
    """
    files = [PartContents(name, tensors) for name, tensors in whole.items() if job.is_main]
    row_bytes = sum(table.shape[1:].numel() * table.itemsize for table in state.sharded.values())
    each = max(1, (MAX_FILE_BYTES - HEADER_BYTES) // max(1, row_bytes))
    for at in range(0, len(state.rows), each):
        rows = state.rows[at : at + each]
        tables = {name: table[at : at + each] for name, table in state.sharded.items()}
        files.append(PartContents(f"rows-{rows.start:09}-{rows.stop:09}", tables, (rows.start, rows.stop)))
    return files


def write_part(folder: Path, contents: PartContents) -> Part:
    """Write one file to disk and return its entry in the manifest. A GPU's tensors are copied here."""
    from safetensors.torch import save_file

    path = _file(folder, contents.name)
    tensors, addresses = {}, set()
    for key, value in contents.tensors.items():
        value = value.detach().cpu().contiguous()
        tensors[key] = value.clone() if value.data_ptr() in addresses else value  # a layer under two names
        addresses.add(tensors[key].data_ptr())
    save_file(tensors, path)
    path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask, and hides files from the group
    sync(path)  # here, because on a network file system rank 0 cannot flush another node's writes
    return Part(name=contents.name, crc32=_crc32(path), rows=contents.rows)


def manifest_text(manifest: Manifest) -> str:
    fields = manifest.model_dump(mode="json")
    return json.dumps({**fields, "crc32": _fields_crc32(fields)}, indent=1) + "\n"


def amend(folder: Path, progress: Progress) -> None:
    """Replace a checkpoint's progress, to note the validation that followed it."""
    manifest = Checkpoint.open(folder).manifest.model_copy(update={"progress": progress})
    with atomic(folder / MANIFEST) as draft:
        draft.write_text(manifest_text(manifest))


def draft_of(folder: Path) -> Path:
    """Return the path that a checkpoint has while it is incomplete."""
    return folder.with_name(f".{folder.name}.partial")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Report a missing file as damage, and an unreadable one as an error, since it may be valid."""
    try:
        yield
    except FileNotFoundError as error:
        raise Damaged(f"{path} is missing") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check its access.") from error


def _file(folder: Path, name: str) -> Path:
    return folder / f"{Path(name).name}.safetensors"


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _fields_crc32(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _overlap(first: tuple[int, int], second: range) -> range:
    return range(max(first[0], second.start), min(first[1], second.stop))
