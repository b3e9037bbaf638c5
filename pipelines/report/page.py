"""report.html: the model card, scores, curves and config of one run or several, on one page."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import yaml

from ..checkpoints.history import folder_of
from ..models.files.paths import owner_of_best
from ..runtime.config import dotted
from ..runtime.errors import OVERWRITE, InputError
from ..runtime.files import atomic
from ..runtime.run_files import REPORT, SCORES
from . import charts, wording
from .ranking import Ranking
from .rendering import title_of, write_page
from .results import Curves, Results
from .run_record import RunRecord, read_record, runs_in

T = TypeVar("T")

TEMPLATE = Path(__file__).with_suffix(".html")
# Key in metrics.jsonl -> title and number format.
METRICS = {
    "loss": ("Loss", ".4g"),
    "accuracy": ("Training accuracy", ".4f"),
    "teacher_cosine": ("Cosine to the teacher", ".3f"),
    "iou": ("IoU of the boxes", ".3f"),
    "landmark_loss": ("Landmark error, relative to the face's size", ".3f"),
    "lr": ("Learning rate", ".3g"),
    "support_share": ("Share of logits that are support vectors", ".3g"),
    "samples_per_second": ("Samples per second", ",.0f"),
    "data_wait": ("Share of time waiting for data", ".3f"),
}
PARTS = {
    "data": "waiting for data",
    "backbone": "backbone, with the gradient all-reduce",
    "head": "head and loss, with their wait for other ranks",
    "waiting": "synchronisation at the end of a step",
    "validation": "validation",
    "saving": "saving",
}


class Report:
    """The report of run folders, sweeps' folders or results files."""

    def __init__(self, given: Sequence[Path]) -> None:
        given = [owner_of_best(path) or path for path in given]
        self._given, self._paths = given, [run for path in given for run in runs_in(path)]
        self._runs, self._names = dict(enumerate(map(read_record, self._paths))), _short_names(self._paths)
        trained = {self._names[number]: run for number, run in self._runs.items() if run.config}
        self.ranking = Ranking.of(trained) if len(trained) > 1 or self._paths != given else None
        data = {str(_settings(run.config).get("data.train")) for run in trained.values()}
        if self.ranking and not self.ranking.sets and len(data) > 1:  # losses on two sets say nothing
            self.ranking = None

    def write(self, out: Path | None = None, replace: bool = False) -> Path:
        """Write the page and return its path. Without `replace`, no other page is lost."""
        first, *others = self._given
        out = out or (first / REPORT if first.is_dir() and not others else Path("comparison.html"))
        is_own = not others and out.resolve() == first.resolve() / REPORT
        check = None if replace else partial(_require_same_runs, out, is_own)
        with atomic(out, [file for path in self._paths for file in _results_in(path)], check) as draft:
            write_page(draft, TEMPLATE, names=self._names, ranking=self.ranking, **_contents(self._runs))
        return out


def write_report(run: Path, *others: Path, out: Path | None = None, replace: bool = False) -> Path:
    """Read runs and write their report."""
    return Report([run, *others]).write(out, replace)


def _require_same_runs(out: Path, is_own: bool, draft: Path) -> None:
    """Refuse to replace a page that shows other runs: it may be all that is left of them.

    A run's own report is replaced under any title, since the run may have been renamed.
    """
    if not out.exists():
        return
    if (title := title_of(out)) is None:
        raise InputError(f"{out}: already exists, and is no report of svface's. Choose another --out.")
    if not is_own and set(title.split(", ")).difference((title_of(draft) or "").split(", ")):
        raise InputError(f"{out}: is the report of {title}. {OVERWRITE}")


def _results_in(path: Path) -> list[Path]:
    """Return the files whose names and faces the page shows."""
    return list(path.glob(SCORES)) if path.is_dir() else [path]


def _short_names(paths: Sequence[Path]) -> list[str]:
    whole = [path.resolve() for path in paths]
    if len({path.name for path in whole}) == len(whole):
        return [path.name for path in whole]
    return [str(path.relative_to(os.path.commonpath([each.parent for each in whole]))) for path in whole]


@dataclass(frozen=True)
class _Benchmark:
    """One benchmark's results, by the number of each run that has them."""

    title: str
    results: Mapping[int, Results]

    @property
    def curves(self) -> dict[int, Curves]:
        return {number: each.curves for number, each in self.results.items()}

    @property
    def rocs(self) -> dict[int, charts.Points]:
        return {number: curves.roc for number, curves in self.curves.items() if curves.roc}

    @property
    def cmcs(self) -> dict[int, charts.Points]:
        return {
            number: list(enumerate(each.cmc, start=1)) for number, each in self.results.items() if each.cmc
        }

    @property
    def points(self) -> dict[str, dict[int, Mapping[str, Any]]]:
        """The rows of the table of operating points."""
        return _rows(
            (f"{point['far']:g}", number, point)
            for number, each in self.results.items()
            for point in wording.main_points(list(map(vars, each.curves.points)), each.figures.get("far"))
        )

    @property
    def leader(self) -> int | None:
        """The run whose interval lies above those of all the others, if there is one."""
        intervals = {number: each.interval or (-math.inf, math.inf) for number, each in self.results.items()}
        top = max(intervals, key=lambda number: intervals[number][0])
        low = intervals.pop(top)[0]
        return top if intervals and all(high < low for _, high in intervals.values()) else None

    @property
    def threshold(self) -> float | None:
        """The threshold to draw, where there is only one run."""
        first, *others = self.results.values()
        threshold = first.groups.threshold if first.groups else first.figures.get("threshold")
        return threshold if isinstance(threshold, float) and not others else None


def _contents(runs: Mapping[int, RunRecord]) -> dict[str, object]:
    """Return the values that the template shows."""
    benchmarks = list(_benchmarks(runs))
    configs = {number: run.config for number, run in runs.items() if run.config}
    compares = len(runs) > 1 or any(each.baseline for run in runs.values() for each in run.results.values())
    return {
        "runs": runs,
        "compares": compares,
        "benchmarks": benchmarks,
        "headlines": _rows(cell for benchmark in benchmarks for cell in _headlines(benchmark, compares)),
        "checkpoint_of": partial(folder_of, Path()),
        "cards": _rows(
            (title, number, text) for number, run in runs.items() for title, text in run.card.items()
        ),
        "curves": list(_training_curves(runs)),
        "times": _rows(cell for number, run in runs.items() for cell in _times(number, run)),
        "configs": configs,
        "differences": _differences(configs),
    }


def _headlines(benchmark: _Benchmark, compares: bool) -> Iterator[tuple[str, int, tuple[str, bool]]]:
    """Yield the cells of the table of scores: each one's text, and whether it is bold.

    On a page that compares, bold is kept for a real difference.
    """
    for number, results in benchmark.results.items():
        for place, (title, score) in enumerate(results.headlines.items()):
            is_bold = not compares or (place == 0 and number == benchmark.leader)
            cell = ("too few impostors", False) if score is None else (f"{score:.4f}", is_bold)
            yield f"{benchmark.title}: {title}", number, cell
        if found := results.baseline:
            cell = wording.difference(found.overall.model_dump()), found.overall.verdict != "same"
            yield f"{benchmark.title}: {found.title}, less that of {found.model}", number, cell


def _times(number: int, run: RunRecord) -> Iterator[tuple[str, int, tuple[float, float]]]:
    """Yield the share and the seconds of each part of a run's loop."""
    spent = {part: sum(seconds for _, seconds in points) for part, points in run.seconds.items()}
    for part, title in PARTS.items() if (total := sum(spent.values())) > 0 else ():
        yield title, number, (spent.get(part, 0) / total, spent.get(part, 0))


def _rows(cells: Iterable[tuple[str, int, T]]) -> dict[str, dict[int, T]]:
    """Arrange (title, run, value) as a table with a row for each title and a column for each run."""
    rows: dict[str, dict[int, T]] = {}
    for title, number, value in cells:
        rows.setdefault(title, {})[number] = value
    return rows


def _benchmarks(runs: Mapping[int, RunRecord]) -> Iterator[_Benchmark]:
    """Yield each benchmark once. Two of one name, such as pairs.txt, are told apart by their digests."""
    found = _rows((key, number, each) for number, run in runs.items() for key, each in run.results.items())
    names = {key: next(iter(results.values())).name for key, results in found.items()}
    uses = Counter(names.values())
    for key, name in names.items():
        yield _Benchmark(key if uses[name] > 1 else name, found[key])


def _training_curves(runs: Mapping[int, RunRecord]) -> Iterator[tuple[str, str, Mapping[int, charts.Points]]]:
    """Yield each chart's title, its number format, and each run's points."""
    validations = _rows(
        (name, n, points) for n, run in runs.items() for name, points in run.validations.items()
    )
    for name, lines in validations.items():
        yield f"Validation: {name}", ".4f", lines
    for key, (title, number_format) in METRICS.items():
        if lines := {number: run.metrics[key] for number, run in runs.items() if key in run.metrics}:
            yield title, number_format, lines


def _differences(configs: Mapping[int, str]) -> dict[str, dict[int, str]]:
    """Return each run's value of the keys on which the configs differ."""
    values = {number: _settings(text) for number, text in configs.items()}
    keys = dict.fromkeys(key for each in values.values() for key in each)
    rows = _rows((key, number, str(each.get(key, ""))) for key in keys for number, each in values.items())
    return {key: cells for key, cells in rows.items() if len(set(cells.values())) > 1}


def _settings(config: str) -> dict[str, object]:
    try:
        return dotted(yaml.safe_load(config))
    except (yaml.YAMLError, AttributeError, RecursionError):  # edited by hand: the page still shows its text
        return {}
