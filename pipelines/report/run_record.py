"""What a report reads from a run folder or a results file."""

import json
import math
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ..checkpoints import history
from ..checkpoints.checkpoint import Best
from ..models.files.card import card_rows
from ..models.files.digest import read_metadata
from ..models.files.metadata import PROVENANCE_KEY, read_settings
from ..models.files.thresholds import read_thresholds
from ..runtime.errors import InputError
from ..runtime.run_files import CONFIG, METRICS, MODEL_FILE
from .results import FOLDER, SUFFIX, Results

Series = dict[str, list[tuple[int, float]]]


@dataclass
class RunRecord:
    """One run's config, metrics, scores and model card."""

    config: str = ""
    metrics: Series = field(default_factory=lambda: defaultdict(list))
    """Steps and values, by their key in metrics.jsonl."""
    validations: Series = field(default_factory=lambda: defaultdict(list))
    seconds: Series = field(default_factory=lambda: defaultdict(list))
    """What each part of the loop took since the line before."""
    finished: bool = False
    results: dict[str, Results] = field(default_factory=dict)
    card: dict[str, str] = field(default_factory=dict)
    best: Best | None = None
    """The best validation, if its checkpoint is kept and is not the last."""


def runs_in(path: Path) -> list[Path]:
    """Return the runs that have begun in a sweep's folder, or else the path itself."""
    members = [] if os.path.lexists(path / CONFIG) else sorted(path.glob(f"*/{METRICS}"))
    return [file.parent for file in members] or [path]


def read_record(path: Path) -> RunRecord:
    if path.is_file():
        found = Results.read(path)
        return RunRecord(results={found.key: found}, card=found.model)
    try:
        record = RunRecord((path / CONFIG).read_text(encoding="utf-8", errors="replace"))
        _read_metrics(path / METRICS, record)
    except OSError as error:
        raise InputError(
            f"{error.filename}: cannot be read ({error.strerror}). "
            "Give a run folder, or a sweep's once a member has begun."
        ) from error
    kept = (file for file in sorted(path.glob(f"{FOLDER}/*{SUFFIX}")) if not file.name.startswith("."))
    record.results = {found.key: found for found in map(Results.read, kept)}
    record.card, record.best = _card(path / MODEL_FILE), _earlier_best(path)
    record.finished = (path / MODEL_FILE).exists()
    return record


def _card(file: Path) -> dict[str, str]:
    try:
        metadata = read_metadata(file)
        model, thresholds = read_settings(metadata, file), read_thresholds(file)
    except InputError:  # the run is under way, or is a detector's
        return {}
    provenance = metadata.get(PROVENANCE_KEY, "")
    rows = card_rows(model.dim, model.side, str(model.preprocessing), provenance, thresholds)
    return {"Network": model.name, **rows}


def _earlier_best(run: Path) -> Best | None:
    manifest = history.newest_manifest(run)
    if not manifest or not (best := manifest.progress.best) or best.step == manifest.progress.step:
        return None
    return best if history.folder_of(run, best.step).exists() else None


def _read_metrics(file: Path, record: RunRecord) -> None:
    for number, line in enumerate(file.read_bytes().splitlines(keepends=True), start=1):
        try:
            row = json.loads(line) if line.strip() else {}
            nested = (
                (record.seconds, row.pop("seconds", {})),
                (record.validations, row.pop("val", None) or {}),
            )
            for series, values in *nested, (record.metrics, row):
                for name, value in values.items():
                    if value is not None and math.isfinite(value):
                        series[name].append((int(row["step"]), value))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            if line.endswith(b"\n"):  # or else the run is still writing it
                raise InputError(f"{file}, line {number}: is not a line of metrics. Remove it.") from error
