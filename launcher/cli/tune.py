"""The `svface tune` command."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from .. import entry_points
from ..distributed.launch import quieten_torch
from .options import Config, Nproc, Overrides, face_config
from .output import Printout, table

if TYPE_CHECKING:
    from ...pipelines.diagnostics.tune.search import TrialRow, Tuned
    from ...pipelines.recognize.config import FaceConfig

GIB = 1 << 30


def tune(
    config: Config,
    overrides: Overrides = None,
    nproc: Nproc = 1,
    minutes: Annotated[float, typer.Option(min=0, max=10_000, help="The time for all trials together.")] = 20,
) -> Printout:
    """Find the fastest settings for this machine. Keys that you give stay, and nothing is written."""
    from ...pipelines.runtime.config import overridden

    settings, given = tuned_config(config, overrides), {key for key, _ in overridden(overrides or [])}
    quieten_torch()
    from ...pipelines.diagnostics.tune.search import tune
    from ..distributed.trials import with_trials

    result = with_trials(
        partial(entry_points.trial, settings), partial(tune, settings, given, 60 * minutes), nproc
    )
    return Printout(result, *_lines(result) if result else ())  # only rank 0 has one


def tuned_config(source: str, overrides: list[str] | None) -> FaceConfig:
    """Load the config to tune, which needs no `out`."""
    return face_config(source, ["out=.", *(overrides or [])])


def _lines(result: Tuned) -> Iterator[str]:
    yield f"On {result.ranks} x {result.device}. Each change is tried on top of the faster ones above it."
    titles = ["change", "samples/s", "peak GiB", "gradient gap", "verdict"]
    yield table(titles, map(_cells, result.trials))
    yield from (f"{_name(row)}: {row.detail}" for row in result.trials if row.detail)
    if any(row.verdict == "no time" for row in result.trials):
        yield "The search ended early. To try the rest, give it more time (--minutes)."
    if any(override.startswith("train.accumulate=") for override in result.overrides):
        yield "train.accumulate also sets the batch that BatchNorm sees. To keep yours, give it to tune."
    if not result.overrides:
        yield f"No change is clearly faster than the config's {result.samples_per_second:,.0f} samples/s."
        return
    untuned = result.untuned_samples_per_second
    gain = f", {result.samples_per_second / untuned:.2f} times the config's" if untuned else ""
    yield f"For {result.samples_per_second:,.0f} samples/s{gain}, add to svface train:"
    yield " ".join(result.overrides)


def _name(row: TrialRow) -> str:
    return " ".join(row.change) or "as given"


def _cells(row: TrialRow) -> list[str]:
    speed = f"{row.samples_per_second:,.0f}" if row.samples_per_second else ""
    peak = f"{row.peak_bytes / GIB:,.1f}" if row.peak_bytes else ""
    gap = "" if row.gradient_gap is None else f"{row.gradient_gap:.1%}"
    return [_name(row), speed, peak, gap, row.verdict]
