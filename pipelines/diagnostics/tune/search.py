"""The search of `svface tune`: one setting at a time, kept if it is right and twice clearly faster."""

import logging
import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from ...recognize.config import FaceConfig
from ...runtime.config import dotted
from ...runtime.errors import InputError, Stopped, SvfaceError
from .candidates import LEAN, PLAIN, footprint, keys_to_try, own_threads, values_to_try, ways_to_fit
from .gradients import KEPT_BITS, KEPT_BITS_IN_CPU_FLOAT32, Gradients, departure
from .trial import Changes, Failure, Measurement, Runner, Trial, as_overrides

log = logging.getLogger(__name__)

LEAST_GAIN = 1.03
MOST_REPEATS = 2  # the second is for a gain that the scatter between processes could explain
PATIENCE, SPARE_SECONDS = 3, 20  # a trial that takes so many times the longest so far, and more, has hung


@dataclass
class TrialRow:
    """One trial's line in the table of results."""

    change: list[str]
    """Its overrides, on top of the best settings before it."""
    verdict: str = "no time"
    detail: str = ""
    samples_per_second: float | None = None
    peak_bytes: int | None = None
    gradient_gap: float | None = None
    """Its distance from the plain path's gradient, as a share of that one's length."""


@dataclass(frozen=True)
class Tuned:
    """The result of a search, which `svface plan --speed` reads back."""

    overrides: list[str]
    samples_per_second: PositiveFloat
    untuned_samples_per_second: PositiveFloat | None
    """The speed of the config as it is, or None if that does not run."""
    device: str
    ranks: PositiveInt
    trials: list[TrialRow] = field(default_factory=list)


def tune(config: FaceConfig, given: Collection[str], seconds: float, ranks: int, run: Runner) -> Tuned:
    """Search for the fastest settings.

    The keys in `given` stay. The config as it is gets measured, however few the `seconds`.
    """
    return _Search(config, given, _Budget(run, seconds)).run(ranks)


@dataclass
class _Candidate:
    changes: Changes
    row: TrialRow
    runs: list[Measurement] = field(default_factory=list)

    def speeds(self) -> list[float]:
        """Return the speed in each of its last two processes.

        An earlier one may have met another load on the machine.
        """
        return [float(np.median(run.rates)) for run in self.runs[-2:]]

    def quantile(self, share: float) -> float:
        return float(np.quantile([rate for run in self.runs[-2:] for rate in run.rates], share))

    def gain_over(self, other: "_Candidate") -> float:
        """Return the smallest speed-up over `other`, or 1 if their timings overlap."""
        apart = self.quantile(0.25) > other.quantile(0.75)
        return min(self.speeds()) / max(other.speeds()) if apart else 1.0

    def scatter(self) -> float:
        return max(self.speeds()) / min(self.speeds())


class _OutOfTime(Exception):
    pass


class _Budget:
    """Runs trials for as long as there is time."""

    def __init__(self, run: Runner, seconds: float) -> None:
        self._run, self._seconds, self._end = run, seconds, monotonic() + seconds
        self._took: list[float] = []
        self._count = 0
        self._stopped = False

    def run(self, trial: Trial, compiles: bool = False) -> Measurement | Failure:
        limit = left = self._end - monotonic() if self._count else math.inf
        if self._stopped or left < min(self._took, default=1):
            raise _OutOfTime
        if self._took and trial.timed:  # the plain path, which is not timed, may be many times slower
            limit = max(PATIENCE * max(self._took) + SPARE_SECONDS, compiles * self._seconds / 2)
        began, self._count = monotonic(), self._count + 1
        try:
            outcome = self._run(trial._replace(number=self._count - 1), min(limit, left))
        except Stopped:
            if not self._took:
                raise
            self._stopped = True
            raise _OutOfTime from None
        if isinstance(outcome, Measurement):
            self._took.append(monotonic() - began)
        elif outcome.kind == "timed out" and left <= limit:
            raise _OutOfTime
        return outcome


class _Search:
    def __init__(self, config: FaceConfig, given: Collection[str], budget: _Budget) -> None:
        self._config, self._given, self._budget = config, given, budget
        self._defaults = dotted(config.model_dump())
        self._tried: list[_Candidate] = []
        self._plain: dict[tuple[int, int | None], Gradients | Failure] = {}

    def run(self, ranks: int) -> Tuned:
        best = self._first_candidate(ranks)
        for key in keys_to_try(best.runs[0]):
            while candidate := self._next_untried(best, self._variations(key, best)):
                with suppress(_OutOfTime):
                    best = self._faster_of(best, candidate)
                _log_trial(candidate.row)
        if best is not (untuned := self._tried[0]) and untuned.row.verdict == "untuned":
            with suppress(_OutOfTime):
                best = self._final_comparison(untuned, best)
        machine, rows = best.runs[0].machine, [each.row for each in self._tried]
        assert best.row.samples_per_second
        speeds = best.row.samples_per_second, rows[0].samples_per_second
        return Tuned(as_overrides(best.changes), *speeds, machine.name, machine.cluster.gpus, rows)

    def _first_candidate(self, ranks: int) -> _Candidate:
        """Return the first candidate: the config as it is, or else the nearest one that runs and is right."""
        untuned = _Candidate({}, TrialRow([]))
        self._tried.append(untuned)
        failure = self._time(untuned)
        if not failure:
            # What `auto` and `null` came to. A change back to that is then known as the untuned config.
            self._defaults["train.precision"] = untuned.runs[0].precision
            self._defaults["data.threads"] = own_threads(self._config, untuned.runs[0])
            with suppress(_OutOfTime):
                self._gradients_match(untuned)
            if untuned.row.verdict != "wrong":
                untuned.row.verdict = "untuned"
        full = failure and failure.kind == "out of memory"
        if failure and failure.exit_code == InputError.exit_code and not full:
            raise InputError(failure.message)
        _log_trial(untuned.row)
        if untuned.row.verdict == "untuned":
            return untuned
        free = {key: value for key, value in PLAIN.items() if key not in self._given}
        ways = ways_to_fit(self._config, ranks) if full else iter([free])
        with suppress(_OutOfTime):
            while candidate := self._next_untried(untuned, ways):
                if not self._time(candidate):
                    candidate.row.verdict = "runs"
                    with suppress(_OutOfTime):
                        self._gradients_match(candidate)
                _log_trial(candidate.row)
                if candidate.runs and candidate.row.verdict != "wrong":
                    return candidate
        if failure:
            raise (InputError if failure.exit_code == InputError.exit_code else SvfaceError)(failure.message)
        raise SvfaceError(
            f"The config does not compute what the plain path does: {untuned.row.detail}. Run svface doctor, "
            "and tune again with fewer keys given or more --minutes."
        )

    def _variations(self, key: str, best: _Candidate) -> Iterator[Changes]:
        values = values_to_try(key, self._config.with_values(best.changes), best.runs[0])
        return ({key: value} for value in values)

    def _next_untried(self, best: _Candidate, options: Iterator[Changes]) -> _Candidate | None:
        """Return the best candidate with the first of the `options` that is allowed and yet to be tried."""
        for option in options:
            merged = {**best.changes, **option}
            changes = {key: value for key, value in merged.items() if value != self._defaults[key]}
            is_new = all(changes != each.changes for each in self._tried)
            if is_new and option.keys().isdisjoint(self._given):
                shown = {key: value for key, value in option.items() if key in changes or key in best.changes}
                self._tried.append(_Candidate(changes, TrialRow(as_overrides(shown))))
                return self._tried[-1]
        return None

    def _faster_of(self, best: _Candidate, candidate: _Candidate) -> _Candidate:
        """Time a candidate against the best so far, and return the faster.

        The two take turns, so that a machine which drifts favours neither.
        """
        row, last = candidate.row, best.runs[0]
        if last.machine.cluster.on_cpu and self._exceeds_memory(candidate, best):
            row.verdict, row.detail = "out of memory", "as predicted, so it was not tried"
            return best
        if self._time(candidate):
            return best
        turned_on = {
            key for key, value in candidate.changes.items() if value and value != best.changes.get(key)
        }
        if candidate.runs[0].mode == last.mode and turned_on & {"train.compile", "train.cuda_graphs"}:
            row.verdict, row.detail = "failed", f"it fell back to {last.mode}; svface train says why"
            return best
        if not self._gradients_match(candidate):
            return best
        for _ in range(MOST_REPEATS):
            if candidate.gain_over(best) < LEAST_GAIN:
                break
            row.detail = "it seemed faster, but that was not confirmed"
            if not self._time_again(best):
                break
            if self._time(candidate) or not self._gradients_match(candidate):
                return best
            if candidate.gain_over(best) >= max(LEAST_GAIN, candidate.scatter(), best.scatter()):
                row.verdict, row.detail = "faster", ""
                return candidate
        row.verdict, row.detail = "no faster", ""
        return best

    def _final_comparison(self, untuned: _Candidate, best: _Candidate) -> _Candidate:
        """Time the untuned config and the best one again, and return the faster.

        The two figures of the result should come from the same minute.
        """
        if self._time_again(untuned) and self._time_again(best):
            for each in untuned, best:
                each.row.samples_per_second = each.speeds()[-1]
            if best.speeds()[-1] <= untuned.speeds()[-1]:
                untuned.row.detail = "timed again at the end, it was as fast as with the changes"
                return untuned
        return best

    def _exceeds_memory(self, candidate: _Candidate, best: _Candidate) -> bool:
        """Return whether a candidate needs more memory than the best, and more than fits.

        A node that runs out of memory may kill other processes than the trial's.
        """
        new, old = (
            footprint(self._config.with_values(each.changes), best.runs[0]) for each in (candidate, best)
        )
        return not new.fits() and sum(new.memory().values()) > sum(old.memory().values())

    def _time(self, candidate: _Candidate) -> Failure | None:
        train, row = self._config.with_values(candidate.changes).train, candidate.row
        outcome = self._budget.run(Trial(candidate.changes), train.compile or bool(train.cuda_graphs))
        if isinstance(outcome, Failure):
            row.verdict, row.detail = outcome.kind, outcome.message.partition("\n")[0]
            return outcome
        candidate.runs.append(outcome)
        row.samples_per_second, row.peak_bytes = candidate.quantile(0.5), outcome.peak_bytes
        return None

    def _time_again(self, best: _Candidate) -> bool:
        """Time a candidate once more, and return whether it ran. One failure keeps its earlier verdict."""
        said = best.row.verdict, best.row.detail
        failure = self._time(best)
        best.row.verdict, best.row.detail = said
        return not failure

    def _gradients_match(self, candidate: _Candidate) -> bool:
        """Return whether a candidate's gradients match the plain path's.

        Both have the same micro-batches, since those change BatchNorm's statistics.
        """
        last, row = candidate.runs[-1], candidate.row
        parts = self._config.with_values(candidate.changes).train.accumulate
        exact = last.machine.cluster.on_cpu and last.precision == "float32"
        plain = rounded = self._plain_gradients(parts, None)
        if isinstance(plain, Gradients) and departure(last.gradients, plain):
            bits = KEPT_BITS_IN_CPU_FLOAT32 if exact else KEPT_BITS[last.precision]
            rounded = self._plain_gradients(parts, bits)
        if isinstance(rounded, Failure):
            row.verdict = "not checked"
            row.detail = f"not checked, as the plain path failed: {rounded.message.splitlines()[0]}"
            return False
        assert isinstance(plain, Gradients)
        if cause := departure(last.gradients, plain, rounded):
            row.verdict, row.detail = "wrong", cause
        row.gradient_gap = gap if math.isfinite(gap := last.gradients.gap(plain)) else None
        return not cause

    def _plain_gradients(self, parts: int, kept_bits: int | None) -> Gradients | Failure:
        if (parts, kept_bits) not in self._plain:
            changes = {**PLAIN, "train.accumulate": parts, "train.recompute": False}
            outcome = self._budget.run(Trial(changes, timed=False, kept_bits=kept_bits))
            if isinstance(outcome, Failure):  # float32 needs twice the memory
                outcome = self._budget.run(Trial({**changes, **LEAN}, timed=False, kept_bits=kept_bits))
            self._plain[parts, kept_bits] = outcome if isinstance(outcome, Failure) else outcome.gradients
        return self._plain[parts, kept_bits]


def _log_trial(row: TrialRow) -> None:
    speed = f", {row.samples_per_second:,.0f} samples/s" if row.samples_per_second else ""
    log.info("%s: %s%s", " ".join(row.change) or "As given", row.verdict, speed)
