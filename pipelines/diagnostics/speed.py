"""The speed that `plan` reckons with: a number, an earlier run's, or what `svface tune` measured."""

import json
import math
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from pydantic import TypeAdapter

from ..checkpoints import history
from ..recognize.config import FaceConfig
from ..report.run_record import read_record
from ..runtime.config import dotted, with_overrides
from ..runtime.errors import InputError
from ..runtime.files import expand_user
from ..train.duration import Pace, work_at
from ..train.schedule import Schedule
from ..train.time_left import STEP_PARTS
from .tune.search import Tuned

REMEDY = "Give samples per second, a run folder, or a file with the output of `svface tune --json`."
MAX_BYTES = 1 << 20
SPEED_KEYS = "model.name", "model.side", "model.dim", "head.sample_rate", "train.precision", "train.optimizer"


class Speed(NamedTuple):
    pace: Pace
    basis: str
    """Where it is from, and what it assumes."""


def read_speed(source: str, config: FaceConfig, ranks: int) -> Speed:
    """Return the pace of `config` on so many ranks. `source` is what `--speed` was given."""
    path = expand_user(source)
    if path.is_dir():
        return _of_run(path, config, ranks)
    if path.is_file():
        return _of_tuning(path, config, ranks)
    try:
        if not 1e-6 < (rate := float(source)) < math.inf:
            raise ValueError
    except ValueError:
        raise InputError(f"--speed: {source!r} is no file, folder or positive number. {REMEDY}") from None
    return Speed(Pace({1: config.train.batch / rate}), f"{rate:,g} samples/s at the full side, as given")


def _of_tuning(file: Path, config: FaceConfig, ranks: int) -> Speed:
    try:
        with file.open("rb") as opened:
            tuned = TypeAdapter(Tuned).validate_python(json.loads(opened.read(MAX_BYTES)))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"--speed: {file} holds no result of `svface tune`. {REMEDY}") from error
    rate, settings = tuned.samples_per_second, " ".join(tuned.overrides)
    applied = f" with {settings}" if settings else ""
    if tuned.untuned_samples_per_second and with_overrides(config, tuned.overrides) != config:
        rate, applied = tuned.untuned_samples_per_second, f" without its advice ({settings})"
    basis = f"{rate:,.0f} samples/s that tune measured on {tuned.ranks} x {tuned.device}{applied}"
    return Speed(
        Pace({1: config.train.batch / rate * tuned.ranks / ranks}), basis + _scaling(tuned.ranks, ranks)
    )


def _of_run(run: Path, config: FaceConfig, ranks: int) -> Speed:
    """Take medians over a run's lines of metrics, since those after a start also hold the start-up."""
    record, manifest = read_record(run), history.newest_manifest(run)
    rates, samples = (dict(record.metrics.get(key, [])) for key in ("samples_per_second", "samples"))
    if not manifest or len(rates) < 2:
        raise InputError(f"--speed: {run} needs a checkpoint and two lines of metrics. Let it train further.")
    try:
        earlier = FaceConfig.model_validate(manifest.config)
    except ValueError as error:
        raise InputError(f"--speed: {run} is no run of `svface train`. {REMEDY}") from error
    last, epochs = record.metrics["epoch"][-1]
    schedule = Schedule.of(earlier.train, round(samples[last] / epochs), manifest.progress)
    work, batch = partial(work_at, earlier, schedule.length), schedule.batch
    parts = defaultdict(dict, {part: dict(points) for part, points in record.seconds.items()})

    lines = defaultdict(list)  # by the work of their steps, or None where that changed
    for before, step in pairwise(rates):
        first, final = work(samples[before] / batch), work(samples[step] / batch - 1)
        lines[first if first == final else None].append(step)
    if not (steady := {amount: steps for amount, steps in lines.items() if amount}):
        raise InputError(f"--speed: the crops' side changes within each line of {run}. Lower its log.every.")
    scale = config.train.batch * manifest.world_size / ranks
    pace = Pace({amount: scale / median(map(rates.__getitem__, steps)) for amount, steps in steady.items()})
    if network := parts["backbone"]:  # runs of the first release have no parts
        timed = (step for step in steady[max(steady)] if step in network)
        shares = [network[step] / sum(parts[part].get(step, 0) for part in STEP_PARTS) for step in timed]
        validation, save = (median(parts[part].values() or [0]) for part in ("validation", "saving"))
        pace = replace(pace, validation=validation * bool(config.data.val), save=save)
        pace = replace(pace, network_share=median(shares)) if shares else pace

    theirs, ours = (dotted(each.model_dump()) for each in (earlier, config))
    others = ", ".join(f"{key}={theirs[key]}" for key in SPEED_KEYS if theirs[key] != ours[key])
    basis = f"the steps, validations and saves of {run}{_scaling(manifest.world_size, ranks)}"
    return Speed(pace, basis + f". That run had {others}, so the speed may differ" * bool(others))


def _scaling(measured: int, planned: int) -> str:
    return (
        "" if measured == planned else f", if it grows in proportion from {measured:,} to {planned:,} ranks"
    )
