"""The report's charts, as SVG. No name goes into one: matplotlib would read its dollar signs as maths."""

import io
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from .results import Curves

MAX_POINTS = 400
# Okabe and Ito's, which readers with colour blindness can tell apart.
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"
GENUINE, IMPOSTOR = COLOURS[:2]

Points = Sequence[tuple[float, float]]


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def over_steps(lines: Mapping[int, Points]) -> Markup:
    """Draw each run's values over its steps. A long run's neighbouring points are averaged."""
    axes = _axes("step")
    for number, points in lines.items():
        parts = np.array_split(np.array(points), min(len(points), MAX_POINTS))
        _line(axes, number, [part.mean(axis=0) for part in parts])
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _svg(axes)


def on_log_axis(lines: Mapping[int, Points], title: str, tick: str) -> Markup:
    axes = _axes(title)
    axes.set_xscale("log")
    for number, points in lines.items():
        _line(axes, number, points)
    axes.xaxis.set_major_formatter(
        lambda value, _: f"{value:{tick}}".replace("e-0", "e-").removesuffix("e+00")
    )
    axes.xaxis.set_minor_locator(NullLocator())
    return _svg(axes)


def histograms(found: Mapping[int, Curves], threshold: float | None = None) -> Markup:
    """Draw genuine and impostor scores. Among several runs colour tells the run, and impostors are grey."""
    axes = _axes("cosine")
    for number, curves in found.items():
        edges = np.linspace(-1, 1, len(curves.genuine) + 1)
        if len(found) == 1:
            axes.stairs(curves.genuine, edges, color=GENUINE, fill=True, alpha=0.5)
            axes.stairs(curves.impostor, edges, color=IMPOSTOR, fill=True, alpha=0.5)
        else:
            axes.stairs(curves.genuine, edges, color=colour(number), fill=True, alpha=0.35)
            axes.stairs(curves.impostor, edges, facecolor="#0002", edgecolor=colour(number), fill=True, lw=1)
    if threshold is not None:
        axes.axvline(threshold, color="black", linestyle="--", linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    return _svg(axes)


def with_threshold(counts: Sequence[np.ndarray], threshold: float) -> Markup:
    """Draw histograms of cosines and a threshold, on a log scale since the tails decide."""
    axes = _axes("cosine")
    for number, each in enumerate(counts):
        axes.stairs(each, np.linspace(-1, 1, len(each) + 1), color=colour(number), fill=True, alpha=0.5)
    if -1 < threshold <= 1:
        axes.axvline(threshold, color="black", linestyle="--", linewidth=1)
    axes.set(xlim=(-0.5, 1), ylim=(0.5, 2 * max([5, *map(max, counts)])))
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_minor_locator(NullLocator())
    return _svg(axes)


def _axes(title: str) -> Axes:
    axes = Figure(figsize=(4.4, 2.6)).add_axes((0.14, 0.18, 0.81, 0.75), xlabel=title)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _line(axes: Axes, number: int, points: Points) -> None:
    dashes = ("-", "--", ":")[number // len(COLOURS) % 3]
    marker = "." if len(points) < 40 else ""
    axes.plot(*np.transpose(points), color=colour(number), linestyle=dashes, marker=marker, linewidth=1.2)


def _svg(axes: Axes) -> Markup:
    drawing = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        axes.figure.savefig(drawing, format="svg", metadata=blank)  # type: ignore[union-attr]
    return Markup("<svg" + drawing.getvalue().partition("<svg")[2])
