"""The time left, against a simulated run whose true length is known."""

import os
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from support.datasets import recordio_set
from support.training import Run, configured, run_all
from svface.pipelines.checkpoints.checkpoint import Progress
from svface.pipelines.runtime import progress as bars
from svface.pipelines.train.duration import in_words
from svface.pipelines.train.schedule import Schedule
from svface.pipelines.train.time_left import TimeLeft

STEPS = 2000


def simulate(*overrides, allocation=None, start=0):
    with mock.patch("svface.pipelines.train.time_left.monotonic") as clock:
        return simulate_on(clock, overrides, allocation, start)


def simulate_on(clock, overrides, allocation, start):
    """Return by step the estimate, its words and the true time left. Starts and new sides are very slow."""
    config = configured(
        "data", "run", f"train.steps={STEPS}", "model.side=112", "log.validate_every=100",
        "checkpoint.every=50", *overrides,
    )  # fmt: skip
    progress, now, seen = Progress(step=start, samples=12 * start), SimpleNamespace(seconds=0), {}
    schedule = Schedule.of(config.train, 1000, progress)
    clock.side_effect = lambda: now.seconds
    left, last_side = TimeLeft(config, schedule, progress, allocation), 0
    for step in range(start + 1, STEPS + 1):
        side = config.side_at(step - 1, STEPS)
        network = 0.002 * (side / 112) ** 2 / (3 if step <= config.init.freeze else 1)
        now.seconds += (
            network + 0.002 + 5 * (side != last_side) * (step < start + 3) + 9 * (step == start + 30)
        )
        now.seconds += 0.02 * (side != last_side)
        progress.step, progress.samples, last_side = step, 12 * step, side
        left.step()
        left.note_parts({"backbone": network, "head": 0.002})
        for kind, every, seconds in ("validation", 100, 0.1), ("save", 50, 0.03):
            if step % every == 0:
                with left.pause(kind):
                    now.seconds += seconds
        if step % 50 == 0:
            seen[step] = left.seconds(), left.describe(), now.seconds
    return {step: (estimate, text, now.seconds - then) for step, (estimate, text, then) in seen.items()}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("overrides", "start"),
    [
        ([], 0),
        (["resize.sides=[48,80]"], 0),
        (["resize.sides=48"], 700),
        (["init.model=m", "init.freeze=900"], 0),
    ],
)
def test_the_estimate_is_not_misled_by_the_start_an_outage_cheap_steps_or_pauses(overrides, start):
    seen = simulate(*overrides, start=start)
    assert seen.pop(STEPS)[:2] == (None, "")
    for step in range(start + 100, STEPS, 50):
        estimate, _, truth = seen[step]
        assert estimate == pytest.approx(truth, rel=0.02), step


def test_it_says_whether_the_run_fits_its_allocation():
    # 8 s of steps, 2 of validations, 1.2 of saves, 5 at the start and 9 in the outage
    assert simulate(allocation=26)[100][1] == "11 s left, fits the allocation"
    assert simulate(allocation=20)[100][1] == "11 s left, 5 s past the allocation"


def test_durations_in_words():
    assert list(map(in_words, [40, 719, 3590, 11100, 200_000])) == [
        "40 s",
        "12 min",
        "1 h 00 min",
        "3 h 05 min",
        "2 d 7 h",
    ]


def enter_allocation(_job):
    """A rank has the environment of its fork server, which an earlier test may have started."""
    os.environ["SLURM_JOB_END_TIME"] = str(int(time.time()) + 5 * 3600)
    os.environ["SVFACE_SIGNAL_SECONDS"] = str(6 * 3600)


def test_a_real_run_logs_it_and_counts_the_allocation_up_to_its_signal(tmp_path):
    run = Run(configured(recordio_set(tmp_path / "faces", side=16), tmp_path / "run"))
    _, outcome = run_all(1, enter_allocation, run)
    lines = [line for line in outcome.log.splitlines() if line.startswith("step ")]
    assert [" left, 1 h 0" in line for line in lines] == [False] * 3 + [True] * 6 + [False]


def test_the_bar_shows_the_callers_time_left(monkeypatch):
    monkeypatch.setattr(bars, "console", console := bars.Console(force_terminal=True, width=120))
    with console.capture() as shown, bars.progress("Training", 10, time_left=lambda: "7 min left") as advance:
        advance(1)
    assert "7 min left" in shown.get()
