"""The charts of svface's pages, as inline SVG. A plotting library would take most of a page's time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from .axes import Axis
from .results import Curves
from .templates import environment

ACROSS, UP = (62, 418), (216, 12)  # in pixels, where each axis starts and ends
MAX_POINTS, MAX_MARKERS = 400, 40
# Okabe and Ito's, which readers with colour blindness can tell apart.
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"
GENUINE, IMPOSTOR = COLOURS[:2]
SOLID, DASHED, DOTTED = "none", "6 4", "2 3"

Points = Sequence[tuple[float, float]]


class _Shape(NamedTuple):
    """A line through points, or the area that it encloses."""

    points: Points | np.ndarray
    stroke: str = "none"
    fill: str = "none"
    dashes: str = SOLID
    has_markers: bool = False


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def over_steps(lines: Mapping[int, Points]) -> Markup:
    """Draw each run's values over its steps. A long run's neighbouring points are averaged."""
    averaged = {
        number: [part.mean(axis=0) for part in np.array_split(np.array(points), min(len(points), MAX_POINTS))]
        for number, points in lines.items()
    }
    return _lines(averaged, "step", finest=1)


def on_log_axis(lines: Mapping[int, Points], title: str) -> Markup:
    """Draw each run's curve over a logarithmic axis."""
    return _lines(lines, title, log=True)


def histograms(found: Mapping[int, Curves], threshold: float | None = None) -> Markup:
    """Draw genuine and impostor scores. Among several runs colour tells the run, and impostors are grey."""
    shapes = []
    for number, curves in found.items():
        genuine, impostor = _stairs(curves.genuine), _stairs(curves.impostor)
        if len(found) == 1:
            shapes += [_Shape(genuine, fill=f"{GENUINE}80"), _Shape(impostor, fill=f"{IMPOSTOR}80")]
        else:
            shapes += [_Shape(genuine, fill=f"{colour(number)}59"), _Shape(impostor, colour(number), "#0002")]
    highest = max(share for each in found.values() for share in (*each.genuine, *each.impostor, 0.01))
    up = Axis(*UP, 0, 1.05 * highest)
    return _svg("cosine", Axis(*ACROSS, -1, 1), up, shapes + _threshold_line(threshold))


def with_threshold(counts: Sequence[np.ndarray], threshold: float) -> Markup:
    """Draw histograms of cosines and a threshold, on a log scale since the tails decide."""
    shapes = [_Shape(_stairs(each), fill=f"{colour(number)}80") for number, each in enumerate(counts)]
    up = Axis(*UP, np.log10(0.5), np.log10(2 * max([5, *map(max, counts)])), logarithmic=True)
    return _svg("cosine", Axis(*ACROSS, -0.5, 1), up, shapes + _threshold_line(threshold))


def _lines(lines: Mapping[int, Points], title: str, log: bool = False, finest: float = 0) -> Markup:
    x, y = np.concatenate(list(lines.values())).T
    shapes = [
        _Shape(
            points,
            colour(number),
            dashes=(SOLID, DASHED, DOTTED)[number // len(COLOURS) % 3],
            has_markers=len(points) < MAX_MARKERS,
        )
        for number, points in lines.items()
    ]
    return _svg(title, Axis.around(ACROSS, x, log, finest), Axis.around(UP, y), shapes)


def _stairs(heights: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the outline of a histogram from -1 to 1."""
    return np.column_stack([np.linspace(-1, 1, len(heights) + 1).repeat(2), np.pad(np.repeat(heights, 2), 1)])


def _threshold_line(cosine: float | None) -> list[_Shape]:
    if cosine is None or not -1 < cosine <= 1:
        return []
    return [_Shape([(cosine, 0), (cosine, np.inf)], "#000", dashes=DASHED)]


def _svg(title: str, across: Axis, up: Axis, shapes: Sequence[_Shape]) -> Markup:
    placed = []
    for shape in shapes:
        x, y = np.transpose(shape.points)
        placed.append(shape._replace(points=list(zip(across.place(x), up.place(y), strict=True))))
    template = environment().get_template("chart.html")
    return Markup(template.render(title=title, across=across, up=up, shapes=placed))
