"""`loss.straight_through` in new runs, in imported ones, and in those from before that key."""

import shutil
from pathlib import Path

from support.training import Run, assert_identical, configured, losses, run_all
from svface.pipelines.recognize.config import FaceConfig
from svface.pipelines.runtime.config import load_config
from svface.pipelines.runtime.errors import InputError, Stopped

STORED = Path(__file__).parent / "format_1"
ON = "loss.straight_through=true"


def test_an_older_run_resumes_as_it_was_unless_told_otherwise(tmp_path):
    """The stored run lacks the key. It has another margin, so that change is allowed."""

    def older(name, *more):
        folder = shutil.copytree(STORED, tmp_path / name)
        options = "head.sample_rate=0.5", "loss.margin=arc", "checkpoint.allow=[loss.margin]"
        return configured(folder / "data", folder / "run", *options, *more)

    plain, preset = older("plain"), older("preset", ON)
    switched = older("switched", ON, "checkpoint.allow=[loss.margin,loss.straight_through]")
    quiet, stopped, requeued, told = run_all(
        1, Run(plain), Run(preset, stop_at=2), Run(preset), Run(switched)
    )
    assert stopped.error(Stopped) and quiet.value.step == requeued.value.step == told.value.step == 10
    for outcome, warned in (quiet, False), (stopped, True), (requeued, True), (told, False):
        assert ("resumes without it, as it was" in outcome.log) == warned
    assert_identical(plain.out, preset.out)
    assert losses(switched.out)[-1] != losses(plain.out)[-1]


def test_a_new_run_keeps_its_form_and_refuses_the_other(faces, tmp_path):
    def arc(name, *more):
        return configured(faces, tmp_path / name, "loss.margin=arc", *more)

    *_, refused = run_all(
        1, Run(arc("whole", ON)), Run(arc("cut", ON), stop_at=3), Run(arc("cut")),
        Run(arc("true"), stop_at=3), Run(arc("true", ON)),
    )  # fmt: skip
    assert_identical(tmp_path / "whole", tmp_path / "cut")
    assert losses(tmp_path / "true")[1:] != losses(tmp_path / "whole")[1:3]
    assert "loss.straight_through was False and is now True" in refused.error(InputError)


def test_the_preset_and_imported_runs_have_it():
    def at_the_start(preset, *more):
        config = load_config(FaceConfig, preset, ["data.train=faces", "loss.margin=arc", *more])
        return config.settled(None).loss.straight_through

    assert at_the_start("ms1mv3-r50") and at_the_start("smoke", "init.checkpoints=theirs")
    assert not at_the_start("smoke")
    assert not at_the_start("smoke", "init.checkpoints=theirs", "loss.straight_through=false")
