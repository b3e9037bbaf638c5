"""Puts runs, such as the members of a sweep, in the order of their validation."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

from .run_record import RunRecord


@dataclass(frozen=True)
class Standing:
    """One run's place among several. A validation is the mean over the sets that all validated runs have."""

    run: str
    best: float | None
    best_step: int | None
    last: float | None
    loss: float | None
    step: int
    finished: bool


@dataclass(frozen=True)
class Ranking:
    """Runs in order, and the validation sets that decide it."""

    TITLES: ClassVar = "run", "rank", "best validation", "at step", "last validation", "last loss", "steps"
    standings: list[Standing]
    """The best run first."""
    sets: list[str]

    @classmethod
    def of(cls, runs: Mapping[str, RunRecord]) -> "Ranking":
        """Rank by the best validation, and then by the last loss."""
        validated = [set(run.validations) for run in runs.values() if run.validations]
        sets = sorted(set.intersection(*validated)) if validated else []
        standings = [_standing(name, run, sets) for name, run in runs.items()]
        standings.sort(key=lambda each: (each.best is None, -(each.best or 0), each.loss is None, each.loss))
        return cls(standings, sets)

    @property
    def basis(self) -> str:
        if self.sets:
            return f"Ranked by the best validation on {', '.join(self.sets)}"
        return "Ranked by the last loss, with no common data.val. It compares only runs with one loss"

    def rows(self) -> Iterator[list[str]]:
        for rank, each in enumerate(self.standings, start=1):
            figures = (each.best, ".4f"), (each.best_step, ","), (each.last, ".4f"), (each.loss, ".4g")
            cells = ("-" if value is None else format(value, style) for value, style in figures)
            yield [each.run, str(rank), *cells, f"{each.step:,}{'' if each.finished else ', unfinished'}"]


def _standing(name: str, run: RunRecord, sets: list[str]) -> Standing:
    scores = defaultdict(list)
    for step, score in (point for each in sets for point in run.validations.get(each, [])):
        scores[step].append(score)
    means = {step: fmean(some) for step, some in scores.items() if len(some) == len(sets)}
    best = max(means, key=lambda step: (means[step], step), default=None)
    step, loss = run.metrics["loss"][-1] if "loss" in run.metrics else (0, None)
    highest, last = (None, None) if best is None else (means[best], means[max(means)])
    return Standing(name, highest, best, last, loss, step, run.finished)
