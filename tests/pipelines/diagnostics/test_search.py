"""The search, on a simulated machine whose speeds, faults and clock the test sets."""

import math
from unittest import mock

import numpy as np
import pytest

from support.footprints import face_config
from svface.pipelines.diagnostics.tune.gradients import Gradients
from svface.pipelines.diagnostics.tune.search import tune
from svface.pipelines.diagnostics.tune.trial import Failure, Machine, Measurement, as_overrides
from svface.pipelines.recognize.footprint import GIB, Cluster
from svface.pipelines.runtime.config import dotted, overridden
from svface.pipelines.runtime.errors import InputError, Stopped, SvfaceError

TRIAL_SECONDS = 10
FULL = Failure("out of memory", "Out of memory.\nSet train.recompute=true.")


class Simulated:
    """`effects` maps a setting to a factor on the speed, a Failure, "hangs" or "wrong"."""

    def __init__(self, effects, *overrides, noise=0.0, drift=1.0, seed=0, fails=lambda settings: None):
        self.config = face_config("train.precision=auto", "train.batch=1024", "data.loader=torch", *overrides)
        self.effects, self.noise, self.drift, self.fails = effects, noise, drift, fails
        self.random, self.now, self.trials = np.random.default_rng(seed), 0.0, []

    def tune(self, given=(), seconds=3600):
        with mock.patch("svface.pipelines.diagnostics.tune.search.monotonic", lambda: self.now):
            result = tune(self.config, given, seconds, 8, self.run)
        self.verdicts = {" ".join(row.change): row.verdict for row in result.trials}
        return result

    def run(self, trial, seconds):
        self.trials.append(trial)
        config = self.config.with_values(trial.changes)
        settings = {f"{key}={value}".lower() for key, value in dotted(config.model_dump()).items()}
        effects = [effect for setting, effect in self.effects.items() if setting in settings]
        if "hangs" in effects or seconds < TRIAL_SECONDS:
            self.now += seconds
            return Failure("timed out", "It had not finished.")
        self.now += TRIAL_SECONDS
        if failure := self.fails(settings) or next((e for e in effects if isinstance(e, Failure)), None):
            return failure
        speed = 1000 * math.prod(e for e in effects if isinstance(e, float)) * self.drift ** len(self.trials)
        speed *= 1 + self.noise * self.random.normal()
        rates = speed * (1 + self.noise * self.random.normal(size=8)) * (1 + ("wrong" in effects))
        # As BatchNorm does, micro-batches give another gradient.
        gradient = np.ones(4) * config.train.accumulate * (-1 if "wrong" in effects else 1)
        train = config.train
        mode = "cuda graphs" if train.cuda_graphs else "compiled" if train.compile else "eager"
        machine = Machine(Cluster(8, 80 * GIB), "H100", True, 16, 1_000_000)
        precision = train.precision.replace("auto", "bfloat16")
        gradients = Gradients(1.0, {"weight": gradient}, np.ones(2))
        return Measurement(machine, list(rates), 0.0, GIB, precision, mode, gradients)


GAINS = {
    "train.precision=float16": 1.1, "train.compile=true": 1.5, "train.cuda_graphs=true": 1.2,
    "train.reduce_dtype=float16": 1.1, "head.workspace_mb=0": 1.05, "train.accumulate=1": 1.1,
    "data.threads=8": 1.1, "data.threads=16": 1.2, "train.channels_last=false": 0.7, "train.zero=1": 1.01,
}  # fmt: skip


@pytest.mark.quick
def test_it_finds_every_gain_and_its_overrides_load():
    machine = Simulated(GAINS, "train.accumulate=2")
    result = machine.tune()
    best = {setting for setting, gain in GAINS.items() if gain > 1.03} - {"data.threads=8"}
    assert set(result.overrides) == best
    assert result.untuned_samples_per_second == 1000
    assert result.samples_per_second == pytest.approx(1000 * math.prod(map(GAINS.get, best)))
    assert face_config(*result.overrides).train.cuda_graphs is True


@pytest.mark.parametrize("start", ["train.zero=0", "train.zero=1", "train.optimizer=muon"])
def test_it_tries_no_settings_that_exclude_each_other(start):
    machine = Simulated(GAINS | {"train.zero=1": 1.5}, start)
    machine.tune()
    for trial in machine.trials:
        train = face_config(start, *as_overrides(trial.changes)).train
        assert not (train.zero and train.cuda_graphs)


def test_keys_that_were_given_are_never_timed_with_another_value():
    given = ["train={compile: false, precision: auto}", " data.threads =4"]
    machine = Simulated(GAINS, *given)
    result = machine.tune(set(dict(overridden(given))))
    assert result.overrides == ["train.reduce_dtype=float16", "head.workspace_mb=0"]
    timed = {key for trial in machine.trials if trial.timed for key in trial.changes}
    assert timed.isdisjoint({"train.compile", "train.precision", "train.cuda_graphs", "data.threads"})


@pytest.mark.quick
def test_it_goes_past_candidates_that_fail_hang_or_are_wrong():
    faults = {
        "train.precision=float16": "wrong", "train.compile=true": "hangs", "train.zero=1": FULL,
        "train.reduce_dtype=float16": Failure("failed", "Rank 3 was killed by SIGSEGV."),
    }  # fmt: skip
    machine = Simulated(faults | {"data.threads=8": 1.1})
    assert machine.tune().overrides == ["data.threads=8"]
    assert [machine.verdicts[each] for each in faults] == ["wrong", "timed out", "out of memory", "failed"]


def test_noise_is_seldom_chosen_and_a_real_gain_mostly_is():
    """Processes differ by 3%, and so do the stretches within one. A search has about nine candidates."""
    by_noise = [Simulated({}, noise=0.03, seed=seed).tune() for seed in range(50)]
    assert sum(len(result.overrides) for result in by_noise) <= 0.03 * sum(len(r.trials) for r in by_noise)
    real = [Simulated({"train.compile=true": 1.2}, noise=0.03, seed=seed).tune() for seed in range(50)]
    assert sum("train.compile=true" in result.overrides for result in real) >= 45


def test_a_machine_that_warms_up_does_not_favour_later_candidates():
    assert not Simulated({}, drift=1.05).tune().overrides
    result = Simulated({"train.precision=float16": 2.0}, drift=1.05).tune()
    assert result.samples_per_second / result.untuned_samples_per_second == pytest.approx(2 * 1.05)


def test_a_slow_first_trial_does_not_make_a_winner():
    machine, luck = Simulated({}), iter([0.2, 1, 1.05, 1, 1.05, 1.05])

    def under_load(trial, seconds, run=machine.run):
        found, factor = run(trial, seconds), next(luck, 1)
        return found._replace(rates=[factor * rate for rate in found.rates])

    machine.run = under_load
    result = machine.tune()
    assert not result.overrides and result.untuned_samples_per_second > 990


@pytest.mark.parametrize("seconds", [0, 25, 45, 100, 333])
def test_it_ends_within_its_time_with_what_it_has_confirmed(seconds):
    machine = Simulated(GAINS | {"train.compile=true": "hangs", "train.accumulate=1": 1.0})
    result = machine.tune(seconds=seconds)
    assert machine.now <= max(seconds, TRIAL_SECONDS) and "no time" in machine.verdicts.values()
    assert ("train.precision=float16" in result.overrides) == (seconds >= 50)
    assert result.samples_per_second == pytest.approx(1000 * math.prod(map(GAINS.get, result.overrides)))


def test_a_signal_ends_it_with_what_it_has():
    def stop_at_compiling(settings):
        if "train.compile=true" in settings:
            raise Stopped("Stopped.")

    machine = Simulated(GAINS, fails=stop_at_compiling)
    assert machine.tune().overrides == ["train.precision=float16"]
    assert machine.trials[-1].changes["train.compile"]


def test_a_config_that_does_not_fit_gets_settings_that_do():
    machine = Simulated({"train.accumulate=1": FULL, "train.accumulate=2": FULL})
    result = machine.tune()
    assert result.overrides == ["train.accumulate=4"] and result.untuned_samples_per_second is None
    with pytest.raises(SvfaceError, match=r"Set train\.recompute=true"):
        machine.tune(given={"train.accumulate"})


@pytest.mark.parametrize("fault", ["wrong", Failure("failed", "Triton crashed.")])
def test_a_config_that_is_wrong_or_crashes_here_gives_way_to_the_plain_path(fault):
    result = Simulated(
        {"train.compile=true": fault, "train.precision=float32": 0.5}, "train.compile=true"
    ).tune()
    assert "train.compile=false" in result.overrides and result.samples_per_second == 1000


def test_bad_input_ends_it_at_once():
    machine = Simulated({}, fails=lambda _: Failure("failed", "faces: does not exist.", 2))
    with pytest.raises(InputError, match="faces: does not exist"):
        machine.tune()
    assert len(machine.trials) == 1


def test_nothing_is_chosen_that_could_not_be_checked():
    machine = Simulated(GAINS | {"train.precision=float32": FULL})
    assert not machine.tune().overrides and machine.verdicts["train.compile=true"] == "not checked"
