"""Schedules follow the samples consumed."""

import json
import math
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.training import Run, configured, folder_at, metrics, run_all
from svface.pipelines.runtime.errors import Stopped

STORED = Path(__file__).parent / "format_1"
ALLOWED = "checkpoint.allow=train.batch"


def cosine(done):
    return 0.002 * (1 + math.cos(math.pi * done)) / 2


@dataclass
class Watched(Run):
    """It returns the t of each step, as the head's tiles get it."""

    def __call__(self, job):
        self.seen = []
        super().__call__(job)
        return self.seen

    def meddle(self, task):
        scores = task.head._scores

        def note(*arguments):
            made = scores(*arguments)
            self.seen.append(1 + made.targets.boost[0])
            return made

        task.head._scores = note


def test_length_rate_and_ramp_follow_the_samples_whatever_the_batch(faces, tmp_path):
    """Two epochs of 82 images are 14 steps of 12, and the ramp is three quarters of 14, rounded to 10."""
    lengths = {"epochs": (["train.steps=null", "train.epochs=2"], 164), "steps": (["train.steps=14"], 168)}
    cases = [("epochs", 24), ("epochs", 6), ("steps", 20)]
    works = []
    for name, batch in cases:
        settings = faces, tmp_path / f"{name}{batch}", *lengths[name][0], "loss.t_ramp=0.75", ALLOWED
        changed = configured(*settings, f"train.batch={batch}")
        works += [Run(configured(*settings), 7), Run(changed, 1), Watched(changed), Run(changed)]
    outcomes = run_all(1, *works)
    for number, (name, batch) in enumerate(cases):
        _, stopped, finished, again = outcomes[4 * number : 4 * number + 4]
        starts = [*range(0, 84, 12), *range(84, lengths[name][1], batch)]
        lines = metrics(tmp_path / f"{name}{batch}")
        assert [line["samples"] for line in lines] == [*starts[1:], starts[-1] + batch]
        assert [line["lr"] for line in lines] == pytest.approx([cosine(start / 168) for start in starts])
        assert finished.value == pytest.approx([1 + 0.2 * min(1, start / 120) for start in starts[8:]])
        assert f"of {len(starts)}." in stopped.error(Stopped) and f"ends at step {len(starts)}" in stopped.log
        assert "finished" in again.log


@pytest.mark.parametrize("samples", [36, 72])
def test_a_run_of_the_first_release_keeps_its_curve_even_if_it_had_changed_its_batch(tmp_path, samples):
    folder = shutil.copytree(STORED, tmp_path / "copy")
    config = configured(folder / "data", folder / "run", "head.sample_rate=0.5")
    fields = json.loads((path := folder_at(config.out, 3) / "manifest.json").read_text())
    del fields["crc32"]
    fields["progress"]["samples"] = samples
    path.write_text(json.dumps(fields | {"crc32": zlib.crc32(json.dumps(fields, sort_keys=True).encode())}))
    run_all(1, Run(config, stop_at=2), Run(config))
    assert [line["lr"] for line in metrics(config.out)] == [cosine(step / 10) for step in range(10)]
