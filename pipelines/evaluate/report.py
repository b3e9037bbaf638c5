"""report.html: a run's curves, final figures and config on one page that needs no other file."""

import io
import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..runtime.errors import InputError
from ..runtime.files import atomic

# Key in metrics.jsonl -> title and number format.
MEASURES = {
    "loss": ("Loss", ".4g"),
    "accuracy": ("Training accuracy", ".4f"),
    "iou": ("IoU of the boxes", ".3f"),
    "landmark_loss": ("Landmark error, by the face's size", ".3f"),
    "lr": ("Learning rate", ".3g"),
    "support_share": ("Share of logits that are support vectors", ".3g"),
    "samples_per_second": ("Samples a second", ",.0f"),
    "data_wait": ("Share of time waiting for data", ".3f"),
}
MAX_POINTS = 400
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 72rem; margin: auto; padding: 1rem }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(20rem, 1fr)); gap: 1.5rem }
figure { margin: 0 } svg { width: 100%; height: auto } h1, figcaption { overflow-wrap: anywhere }
figcaption b { display: block; font-size: 1.5rem } pre { background: #f5f5f5; padding: 1rem; overflow: auto }
"""


@dataclass
class Curve:
    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)


def write_report(run: Path) -> Path:
    try:
        config = (run / "config.yaml").read_text(encoding="utf-8")
        measures, validations = _read_curves(run / "metrics.jsonl")
    except OSError as error:
        raise InputError(
            f"{error.filename}: cannot be read ({error.strerror}). Give a run folder."
        ) from error
    panels = [_panel(f"Validation: {name}", ".4f", curve) for name, curve in validations.items()]
    panels += [_panel(*MEASURES[key], measures[key]) for key in MEASURES if key in measures]
    title = escape(run.resolve().name)
    page = (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>svface: {title}</title>\n'
        f'<meta name="viewport" content="width=device-width"><style>{STYLE}</style>\n<h1>{title}</h1>\n'
        f"<main>{''.join(panels)}</main>\n<h2>Config</h2><pre>{escape(config)}</pre></html>\n"
    )
    with atomic(run / "report.html") as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
    return run / "report.html"


def _read_curves(file: Path) -> tuple[dict[str, Curve], dict[str, Curve]]:
    """The training measures by key, and the validation accuracies by set."""
    measures: dict[str, Curve] = defaultdict(Curve)
    validations: dict[str, Curve] = defaultdict(Curve)
    for number, line in enumerate(file.read_bytes().splitlines(), start=1):
        try:
            row = json.loads(line)
            points = [(measures, key, row.get(key)) for key in MEASURES]
            points += [(validations, name, value) for name, value in (row.get("val") or {}).items()]
            for curves, name, value in points:
                if value is not None and math.isfinite(value):
                    curves[name].steps.append(int(row["step"]))
                    curves[name].values.append(value)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"{file}, line {number}: is not a line of metrics. Remove it.") from error
    return measures, validations


def _panel(title: str, number_format: str, curve: Curve) -> str:
    """Titles stay outside the drawing, where matplotlib would read a user's dollar signs as maths."""
    last = f"<b>{curve.values[-1]:{number_format}}</b>at step {curve.steps[-1]:,}"
    return f"<figure><figcaption>{escape(title)}{last}</figcaption>{_draw(curve)}</figure>\n"


def _draw(curve: Curve) -> str:
    # A long run is drawn as means of neighbouring points, which keeps the page small.
    parts = np.array_split(np.column_stack([curve.steps, curve.values]), min(len(curve.steps), MAX_POINTS))
    steps, values = np.transpose([part.mean(axis=0) for part in parts])
    figure = Figure(figsize=(4.4, 2.4))
    axes = figure.add_axes((0.14, 0.12, 0.81, 0.79))
    axes.plot(steps, values, marker="." if len(steps) < 40 else "", linewidth=1.2)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    drawing = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(drawing, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "<svg" + drawing.getvalue().partition("<svg")[2]
