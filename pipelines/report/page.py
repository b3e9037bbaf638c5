"""report.html: the model card, scores, curves and config of one run or several, on one page."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import yaml

from ..checkpoints.history import folder_of
from ..metrics.groups import Groups
from ..runtime.config import dotted
from ..runtime.errors import InputError
from ..runtime.files import atomic, writing
from ..runtime.run_files import REPORT
from . import charts, wording
from .results import Results, WorstPair
from .run_record import RunRecord, read_record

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
START = '<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>svface: '
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 72rem; margin: auto; padding: 1rem }
h1, h2, figcaption, th, td, small { overflow-wrap: anywhere } h2 { margin-top: 2.5rem }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(20rem, 1fr)); gap: 1.5rem }
.pairs { display: grid; grid-template-columns: repeat(auto-fill, 10.5rem); gap: 1rem; margin-bottom: 1rem }
figure { margin: 0 } svg { width: 100%; height: auto } small { display: block; color: #555 }
figcaption b { display: block; font-size: 1.5rem } pre { background: #f5f5f5; padding: 1rem; overflow: auto }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .3rem 1.5rem .3rem 0; border-bottom: 1px solid #ddd; vertical-align: top }
i { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
meter { width: 9rem; margin-right: .5rem }
"""


def write_report(run: Path, *others: Path, out: Path | None = None, replace: bool = False) -> Path:
    """Each is a run folder or a file of results. Without `replace`, only a report is overwritten."""
    paths = [run, *others]
    records = [read_record(path) for path in paths]
    page = _Page(_short_names(paths), records).html()
    out = out or (run / REPORT if run.is_dir() and not others else Path("comparison.html"))
    with writing(out):
        if not replace and out.exists() and not out.read_bytes().startswith(START.encode()):
            raise InputError(f"{out}: already exists, and is no report of svface's. Choose another --out.")
    with atomic(out) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace", newline="\n")
    return out


def _short_names(paths: Sequence[Path]) -> list[str]:
    whole = [path.resolve() for path in paths]
    if len({path.name for path in whole}) == len(whole):
        return [path.name for path in whole]
    return [str(path.relative_to(os.path.commonpath([each.parent for each in whole]))) for path in whole]


class _Page:
    """Methods return HTML. A run is known by its number, which also sets its colour."""

    def __init__(self, names: Sequence[str], records: Sequence[RunRecord]) -> None:
        self._names, self._runs = [escape(name) for name in names], dict(enumerate(records))
        self._benchmarks = {key: found.name for run in records for key, found in run.results.items()}

    def html(self) -> str:
        title = ", ".join(self._names)
        found = [{n: r.results[b] for n, r in self._runs.items() if b in r.results} for b in self._benchmarks]
        body = [
            self._headlines(found),
            *map(self._best, self._runs),
            self._card(),
            *map(self._benchmark, found),
            self._training(),
            self._time(),
            self._configs(),
        ]
        return (
            f'{START}{title}</title>\n<meta name="viewport" content="width=device-width">'
            f"<style>{STYLE}</style>\n<h1>{' '.join(map(self._label, self._runs))}</h1>\n"
            f"{''.join(body)}</html>\n"
        )

    def _title(self, results: Results) -> str:
        """Benchmarks of one name, such as two pairs.txt, are told apart by their digests."""
        return results.key if list(self._benchmarks.values()).count(results.name) > 1 else results.name

    def _label(self, number: int) -> str:
        return self._swatch(number) + self._names[number]

    def _swatch(self, number: int) -> str:
        return _square(charts.colour(number)) if len(self._runs) > 1 else ""

    def _table(self, corner: str, rows: Mapping[str, Mapping[int, str]]) -> str:
        numbers = [number for number in self._runs if any(number in cells for cells in rows.values())]
        lines = [f"<tr><th>{corner}" + "".join(f"<th>{self._label(number)}" for number in numbers)]
        for title, cells in rows.items():
            lines.append(f"<tr><td>{escape(title)}" + "".join(f"<td>{cells.get(n, '')}" for n in numbers))
        return f"<table>{''.join(lines)}</table>\n" if rows else ""

    def _headlines(self, benchmarks: Iterable[Mapping[int, Results]]) -> str:
        rows: dict[str, dict[int, str]] = {}
        for number, results in (item for found in benchmarks for item in found.items()):
            for title, value in results.headlines.items():
                shown = "too few impostors" if value is None else f"<b>{value:.4f}</b>"
                rows.setdefault(f"{self._title(results)}: {title}", {})[number] = shown
        return self._table("Scores", rows)

    def _best(self, number: int) -> str:
        if not (best := self._runs[number].best):
            return ""
        scores = ", ".join(f"{escape(name)} {score:.4f}" for name, score in best.val.items())
        return (
            f"<p>{self._swatch(number)}<b>The best checkpoint is not the last.</b> Step {best.step:,} "
            f"validated at {scores}, and is kept in <code>{folder_of(Path(), best.step)}</code>. "
            "The model files and the scores on this page are those of the last step.</p>\n"
        )

    def _card(self) -> str:
        rows: dict[str, dict[int, str]] = {}
        for number, run in self._runs.items():
            for title, text in run.card.items():
                rows.setdefault(title, {})[number] = escape(text)
        return f"<h2>Model card</h2>{self._table('', rows)}" if rows else ""

    def _groups(self, number: int, groups: Groups) -> str:
        found, whose = groups.model_dump(), f": {self._label(number)}" if len(self._runs) > 1 else ""
        lines = ["".join(f"<th>{title}" for title in wording.GROUP_TITLES)]
        lines += ["".join(f"<td>{escape(cell)}" for cell in row) for row in wording.group_rows(found)]
        gaps = "".join(f"<p>{escape(line)}</p>" for line in wording.disparities(found))
        return f"<h3>{wording.groups_heading(found)}{whose}</h3><table><tr>{'<tr>'.join(lines)}</table>{gaps}"

    def _training(self) -> str:
        runs, panels = self._runs.items(), []
        for name in dict.fromkeys(name for _, run in runs for name in run.validations):
            lines = {number: run.validations[name] for number, run in runs if name in run.validations}
            panels.append(self._over_steps(f"Validation: {name}", ".4f", lines))
        for key, (title, number_format) in METRICS.items():
            if lines := {number: run.metrics[key] for number, run in runs if key in run.metrics}:
                panels.append(self._over_steps(title, number_format, lines))
        return f'<h2>Training</h2><div class="grid">{"".join(panels)}</div>\n' if panels else ""

    def _over_steps(self, title: str, number_format: str, lines: Mapping[int, charts.Points]) -> str:
        last = " ".join(f"{self._swatch(n)}{points[-1][1]:{number_format}}" for n, points in lines.items())
        steps = ", ".join(dict.fromkeys(f"{points[-1][0]:,}" for points in lines.values()))
        return _figure(f"{escape(title)}<b>{last}</b>at step {steps}", charts.over_steps(lines))

    def _time(self) -> str:
        rows: dict[str, dict[int, str]] = {}
        for number, run in self._runs.items():
            for part, title in PARTS.items() if run.seconds.total() > 0 else ():
                share = run.seconds[part] / run.seconds.total()
                cell = f'<meter value="{share:.3f}"></meter>{share:.0%} ({run.seconds[part]:,.0f} s)'
                rows.setdefault(title, {})[number] = cell
        return f"<h2>Where the time goes</h2>{self._table('On rank 0', rows)}" if rows else ""

    def _benchmark(self, found: Mapping[int, Results]) -> str:
        rows: dict[str, dict[int, str]] = {}
        for number, each in found.items():
            for point in wording.main_points(list(map(vars, each.curves.points)), each.figures.get("far")):
                rows.setdefault(f"{point['far']:g}", {})[number] = _operating_point(point)
        for number, each in found.items():
            counts = (
                f"{each.curves.genuine_pairs:,} genuine and {each.curves.impostor_pairs:,} impostor pairs"
            )
            notes = "".join(f"<small>{escape(note)}</small>" for note in (counts, *each.notes))
            rows.setdefault("", {})[number] = notes
        groups = "".join(self._groups(number, each.groups) for number, each in found.items() if each.groups)
        worst = "".join(self._worst(number, each.worst) for number, each in found.items())
        return (
            f"<h2>{escape(self._title(next(iter(found.values()))))}</h2>"
            f'<div class="grid">{"".join(_score_figures(found))}</div>'
            f"{self._table('False-accept rate', rows)}{groups}{worst}"
        )

    def _worst(self, number: int, pairs: Sequence[WorstPair]) -> str:
        whose = f": {self._label(number)}" if len(self._runs) > 1 else ""
        kinds = {True: "One person, with the lowest scores", False: "Two people, with the highest scores"}
        return "".join(
            f"<h3>{title}{whose}</h3>"
            f'<div class="pairs">{"".join(_pair(p) for p in pairs if p.same == same)}</div>'
            for same, title in kinds.items()
            if pairs
        )

    def _configs(self) -> str:
        texts = {number: run.config for number, run in self._runs.items() if run.config}
        if len(texts) < 2:
            return "".join(f"<h2>Config</h2><pre>{escape(text)}</pre>" for text in texts.values())
        values = {number: self._settings(number) for number in texts}
        keys = dict.fromkeys(key for each in values.values() for key in each)
        rows = {key: {n: escape(str(each.get(key, ""))) for n, each in values.items()} for key in keys}
        differing = {key: cells for key, cells in rows.items() if len(set(cells.values())) > 1}
        whole = (
            f"<details><summary>{self._label(n)}</summary><pre>{escape(t)}</pre></details>"
            for n, t in texts.items()
        )
        return f"<h2>Configs</h2>{self._table('Where they differ', differing)}{''.join(whole)}"

    def _settings(self, number: int) -> dict[str, object]:
        try:
            return dotted(yaml.safe_load(self._runs[number].config))
        except (yaml.YAMLError, AttributeError, RecursionError):  # edited by hand: the text below still shows
            return {}


def _score_figures(found: Mapping[int, Results]) -> Iterator[str]:
    if rocs := {number: each.curves.roc for number, each in found.items() if each.curves.roc}:
        yield _figure("ROC: true-accept rate", charts.on_log_axis(rocs, "false-accept rate", ".0e"))
    if cmcs := {number: list(enumerate(each.cmc, start=1)) for number, each in found.items() if each.cmc}:
        yield _figure("CMC: share of mates found", charts.on_log_axis(cmcs, "rank", "g"))
    curves = {number: each.curves for number, each in found.items()}
    if len(found) > 1:
        yield _figure("Scores: genuine in colour, impostors grey", charts.histograms(curves))
        return
    (only,) = found.values()
    threshold = only.groups.threshold if only.groups else only.figures.get("threshold")
    threshold = threshold if isinstance(threshold, float) else None
    legend = f"{_square(charts.GENUINE)}genuine {_square(charts.IMPOSTOR)}impostor"
    line = "" if threshold is None else f", threshold {threshold:.3f}"
    yield _figure(f"Scores: {legend}{line}", charts.histograms(curves, threshold))


def _square(colour: str) -> str:
    return f'<i style="background: {colour}"></i>'


def _figure(caption: str, drawing: str) -> str:
    return f"<figure><figcaption>{caption}</figcaption>{drawing}</figure>\n"


def _operating_point(point: Mapping[str, Any]) -> str:
    if point["tar"] is None or point["threshold"] is None:
        return "too few impostors"
    tar = f"TAR <b>{point['tar']:.4f}</b>{wording.between(point['tar_interval'], '.3f')}"
    far = f", FAR{interval}" if (interval := wording.between(point["far_interval"], ".2g")) else ""
    return f"{tar} at cosine {point['threshold']:.4f}{far}"


def _pair(pair: WorstPair) -> str:
    pictures = "".join(f'<img alt="" src="data:image/jpeg;base64,{jpeg}">' for jpeg in pair.jpegs)
    names = "".join(f"<small>{escape(name)}</small>" for name in pair.names)
    return f"<figure>{pictures}<figcaption>{pair.score:.3f}{names}</figcaption></figure>"
