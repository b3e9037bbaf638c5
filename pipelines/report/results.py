"""The results of an evaluation, in the one format that every protocol prints, saves and reports."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, Field

from ..metrics.groups import Groups
from ..metrics.intervals import Interval, student_quantile
from ..metrics.paired import Difference
from ..metrics.roc import Impostors, OperatingPoint, histogram
from ..runtime.errors import InputError
from ..runtime.files import atomic
from ..runtime.permissions import Sources
from ..runtime.stored import file_size, read_stored

FORMAT = 1
FOLDER, SUFFIX = "scores", ".scores.json"  # in a run folder
ROC_POINTS, MAX_BYTES = 120, 16 << 20

Base64 = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/=]*$")]


class WorstPair(BaseModel):
    """A pair that a model gets wrong, with the pictures of its faces if they are kept."""

    same: bool
    score: float
    names: tuple[str, str]
    jpegs: list[Base64] = []
    baseline_score: float | None = None


class Comparison(BaseModel):
    """A model against the older one of `--baseline`."""

    model: str = ""
    """The older model's name."""
    figure: str
    """The key in `--json` of what is compared."""
    title: str
    overall: Difference
    groups: dict[str, Difference]
    got_better: int
    got_worse: int
    """The pairs that only the older model decides rightly."""
    worst: list[WorstPair]
    notes: list[str] = []

    @property
    def figures(self) -> dict[str, object]:
        """The comparison as --json prints it."""

        def named(found: Difference) -> dict[str, object]:
            rates = {self.figure: found.old, f"new_{self.figure}": found.new}
            return rates | found.model_dump(exclude={"old", "new"})

        groups = {name: named(each) for name, each in self.groups.items()}
        others = self.model_dump(include={"model", "got_better", "got_worse"})
        worst = [pair.model_dump(exclude={"jpegs"}) for pair in self.worst]
        return named(self.overall) | others | {"groups": groups, "worst": worst}


class Curves(BaseModel):
    """The ROC curve and score histograms of one verification protocol."""

    genuine_pairs: int
    impostor_pairs: int
    points: list[OperatingPoint]
    roc: list[tuple[float, float]]
    """Pairs of FAR and TAR, up to the highest FAR that the kept impostor scores reach."""
    genuine: list[float]
    """The share of the scores in each bin from -1 to 1."""
    impostor: list[float]

    @classmethod
    def of(cls, genuine: np.ndarray, impostors: Impostors, points: Sequence[OperatingPoint]) -> Self:
        ranks = np.unique(np.geomspace(1, len(impostors.top) - 1 or 1, ROC_POINTS).astype(int))
        thresholds = np.unique([impostors.at(rank) for rank in ranks])[::-1]
        tars = 1 - np.searchsorted(np.sort(genuine), thresholds, side="right") / len(genuine)
        fars = [impostors.above(threshold) / impostors.count for threshold in thresholds]
        return cls(
            genuine_pairs=len(genuine),
            impostor_pairs=impostors.count,
            points=list(points),
            roc=[(far, tar) for far, tar in zip(fars, tars.tolist(), strict=True) if far],
            genuine=(histogram(genuine) / len(genuine)).tolist(),
            impostor=(impostors.histogram / max(1, impostors.histogram.sum())).tolist(),
        )


class Results(BaseModel):
    """One model's results on one benchmark, as they are stored."""

    format: int = FORMAT
    name: str
    inputs: str = ""
    """A digest of the benchmark's lists and options. Runs are compared only where it is the same."""
    figures: dict[str, Any]
    """The protocol's metrics, as --json prints them. `accuracy` is the first of `headlines`."""
    headlines: dict[str, float | None]
    """The main metrics by title. A value is None if there are too few pairs to measure it."""
    notes: list[str]
    """The counts and choices without which the figures cannot be compared."""
    curves: Curves
    cmc: list[float] = []
    worst: list[WorstPair] = []
    groups: Groups | None = None
    baseline: Comparison | None = None
    model: dict[str, str] = {}
    """What was evaluated, as rows of its model card."""

    @property
    def key(self) -> str:
        return f"{self.name}.{self.inputs}" if self.inputs else self.name

    @property
    def interval(self) -> Interval | None:
        """The 95% interval of the first headline, if it has one. An accuracy's is over the folds."""
        if (freedom := self.figures.get("folds", 1) - 1) < 1:
            return self.figures.get("tar_interval")
        reach = student_quantile(freedom) * self.figures["accuracy_std"] / math.sqrt(freedom)
        return self.figures["accuracy"] - reach, self.figures["accuracy"] + reach

    def without_pictures(self) -> Self:
        """Return a copy without the worst pairs' pictures. A comparison has pictures only on request."""
        return self.model_copy(
            update={"worst": [pair.model_copy(update={"jpegs": []}) for pair in self.worst]}
        )

    def write(self, path: Path, sources: Sources = ()) -> None:
        with atomic(path, sources) as draft:
            draft.write_text(json.dumps(self.model_dump()), encoding="utf-8")

    def keep_in(self, run: Path, sources: Sources = ()) -> None:
        self.write(run / FOLDER / f"{self.key}{SUFFIX}", sources)

    @classmethod
    def read(cls, path: Path) -> Self:
        remedy = "Give a file that `svface eval --save` wrote."
        if file_size(path) > MAX_BYTES:
            raise InputError(f"{path}: is over the limit of {MAX_BYTES >> 20} MiB for scores. {remedy}")
        return read_stored(path, "scores", FORMAT, cls.model_validate, remedy, key="format")


def digest(*parts: Sequence[str] | Sequence[bytes] | np.ndarray) -> str:
    state = hashlib.sha256()
    for part in parts:
        for entry in [part.astype("<i4").tobytes()] if isinstance(part, np.ndarray) else part:
            state.update(os.fsencode(entry) + b"\0")
    return state.hexdigest()[:8]
