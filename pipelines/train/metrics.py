"""A run's numbers, as metrics.jsonl, TensorBoard events and lines for people."""

import json
import logging
import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from ..runtime.config import dotted
from ..runtime.files import sync, writing
from ..runtime.job import Job

log = logging.getLogger(__name__)

SHOWN = {
    "epoch": "epoch {:.2f}",
    "loss": "loss {:.3f}",
    "accuracy": "accuracy {:.1%}",
    "support_share": "support vectors {:.1%}",
    "iou": "IoU {:.3f}",
    "lr": "lr {:.3g}",
    "samples_per_second": "{:,.0f} samples/s",
}


class Metrics:
    """All ranks call it and rank 0 writes, so a failure to write ends them all with its cause.

    Opening it drops what an earlier attempt logged after `step`.
    """

    def __init__(self, run: Path, step: int, total: int, job: Job) -> None:
        self._run, self._total, self._job = run, total, job
        self._path = run / "metrics.jsonl"
        self._on_main(lambda: self._open(step))

    def write(self, step: int, values: dict[str, Any]) -> None:
        values = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}
        self._on_main(lambda: self._write(step, values))

    def flush(self) -> None:
        """Call before a checkpoint, or a node that dies could leave a gap in the steps before it."""
        self._on_main(self._flush)

    def close(self) -> None:
        if self._job.is_main:
            with suppress(OSError):  # it would hide the failure that ends the run
                self._board.close()

    def _on_main(self, work: Callable[[], None]) -> None:
        self._job.on_main(writing(self._run)(work))

    def _open(self, step: int) -> None:
        _truncate(self._path, step)
        self._board = SummaryWriter(self._run / "tensorboard", purge_step=step + 1)

    def _write(self, step: int, values: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **values}) + "\n")
        for name, value in dotted(values).items():
            if value is not None:
                self._board.add_scalar(name.replace(".", "/", 1), value, step)

        shown = [text.format(values[name]) for name, text in SHOWN.items() if values.get(name) is not None]
        shown += [f"{name} {score:.4f}" for name, score in values.get("val", {}).items()]
        log.info("step %d/%d  %s", step, self._total, "  ".join(shown))

    def _flush(self) -> None:
        sync(self._path)
        self._board.flush()


def _truncate(path: Path, step: int) -> None:
    path.touch()
    kept = 0
    with path.open("rb") as file, suppress(ValueError, KeyError, TypeError):  # a killed run's last line
        for line in file:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
            kept += len(line)
    os.truncate(path, kept)
