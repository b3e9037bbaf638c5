"""Writes a run's metrics to metrics.jsonl, to TensorBoard and to the console."""

import io
import json
import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ..runtime.files import sync, writing
from ..runtime.job import Job
from ..runtime.run_files import METRICS, TENSORBOARD
from .settings import RunConfig
from .trackers import tagged

log = logging.getLogger(__name__)

SHOWN = {
    "epoch": "epoch {:.2f}",
    "loss": "loss {:.3f}",
    "accuracy": "accuracy {:.1%}",
    "support_share": "support vectors {:.1%}",
    "teacher_cosine": "cosine to the teacher {:.3f}",
    "iou": "IoU {:.3f}",
    "lr": "lr {:.3g}",
    "samples_per_second": "{:,.0f} samples/s",
}


class Metrics:
    """A run's log of metrics. All ranks call it and rank 0 writes, so a failed write ends them all.

    Opening it drops what an earlier attempt logged after `step`.
    """

    def __init__(self, config: RunConfig, step: int, total: int, job: Job) -> None:
        self._run, self._total, self._job = config.out, total, job
        self._patience = config.storage_patience(job)
        self._path = config.out / METRICS
        self._board = config.out / TENSORBOARD / f"events.out.tfevents.{time.time():.6f}"
        job.on_main(lambda: self._open(step))

    def write(self, step: int, values: dict[str, Any], time_left: str = "") -> None:
        """Log a step. `time_left` only ends the console's line."""
        self._job.on_main(lambda: self._write(step, finite_or_none(values), time_left))

    def flush(self) -> None:
        """Put the lines on disk. Call it before a checkpoint, or a node that dies could leave a gap."""
        self._job.on_main(lambda: self._patiently(lambda: sync(self._path)))

    def _patiently(self, work: Callable[[], None]) -> None:
        self._patience.retry_write_on_outage(self._run, writing(self._run)(work))

    def _append(self, path: Path, data: bytes) -> None:
        starts: list[int] = []

        def attempt() -> None:
            with path.open("ab") as file:
                if starts:  # an outage may have let a piece through
                    file.truncate(min(starts[0], file.tell()))
                starts.append(file.tell())
                file.write(data)

        self._patiently(attempt)

    def _open(self, step: int) -> None:
        self._patiently(lambda: _truncate(self._path, step))
        self._patiently(lambda: self._board.parent.mkdir(exist_ok=True))
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))  # it purges the rest

    def _write(self, step: int, values: dict[str, Any], time_left: str) -> None:
        self._append(self._path, json.dumps({"step": step, **values}).encode() + b"\n")
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in tagged(values).items()]
        self._add_event(step=step, summary=Summary(value=scalars))

        shown = [text.format(values[name]) for name, text in SHOWN.items() if values.get(name) is not None]
        shown += [f"{name} {score:.4f}" for name, score in values.get("val", {}).items()]
        log.info("step %d/%d  %s", step, self._total, "  ".join([*shown, time_left]).rstrip())

    def _add_event(self, **fields: Any) -> None:
        """Append an event to TensorBoard's file.

        SummaryWriter would write in a thread, which a full disk ends with a traceback.
        """
        RecordWriter(record := io.BytesIO()).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._append(self._board, record.getvalue())


def finite_or_none(values: dict[str, Any]) -> dict[str, Any]:
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}


def _truncate(path: Path, step: int) -> None:
    path.touch()
    kept = 0
    with path.open("rb") as file, suppress(ValueError, KeyError, TypeError):  # a killed run's last line
        for line in file:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
            kept += len(line)
    os.truncate(path, kept)
