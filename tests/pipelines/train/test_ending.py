"""How a validated run ends: its best model, `train.patience`, and training it further."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from support.models import load_model
from support.training import (
    Run,
    assert_identical,
    checkpoints,
    configured,
    folder_at,
    metrics,
    run_all,
    tensors,
)
from svface.pipelines.checkpoints.checkpoint import Checkpoint, amend
from svface.pipelines.data.formats.bin_file import read_bin, write_bin
from svface.pipelines.models.files.paths import run_of
from svface.pipelines.recognize.run import train_faces
from svface.pipelines.recognize.task import FaceTask
from svface.pipelines.runtime.errors import InputError, Stopped, SvfaceError
from svface.pipelines.train import health, trainer

SCORES = {2: 0.5, 4: 0.8, 6: 0.7, 8: 0.6, 10: 0.9}


def scored(task, final):
    return {"dev": SCORES.get(task.head.steps, 0.1)}


@dataclass
class Scored(Run):
    late: bool = False

    def __call__(self, job):
        with mock.patch.object(trainer, "reads_late", lambda *_: self.late):
            return super().__call__(job)

    def meddle(self, task):
        task.validate = partial(scored, task)


def exported(config, job):
    with mock.patch.object(FaceTask, "validate", scored):
        return train_faces(config, job)


@pytest.fixture
def patient(faces, pairs, tmp_path):
    keys = f"data.val={pairs}", "train.steps=20", "log.validate_every=2", "log.every=100", "train.patience=2"
    return lambda name, *more: configured(faces, tmp_path / name, *keys, *more)


def test_patience_ends_at_one_step_through_stops_and_late_flags(patient):
    whole, cut, late = map(patient, ("whole", "cut", "late"))
    first, again, *stops, resumed, ahead = run_all(
        2,
        Scored(whole),
        Scored(whole),
        Scored(cut, stop_at=7),
        Scored(cut, stop_at=1),  # before the validation that ends the run
        Scored(cut),
        Scored(late, late=True),
    )
    assert all(each.error(Stopped) for each in stops)
    for outcome in first, again, resumed, ahead:
        assert [(each.step, each.ended_early, each.best.step) for each in outcome.results] == [
            (8, True, 4)
        ] * 2
        assert "Ended early at step 8, after 2 validations" in outcome.log
    assert_identical(whole.out, cut.out)
    assert_identical(whole.out, late.out)


class Level(Run):
    def meddle(self, task):
        task.validate = lambda _: {"dev": 0.7}


def test_validations_that_lag_do_not_count_and_a_tie_does(patient):
    resized = "model.name=small", "model.side=32", "resize.sides=16", "resize.until=10"
    configs = patient("plain"), patient("warming", "train.warmup=6"), patient("resized", *resized)
    assert [each.value.step for each in run_all(1, *map(Level, configs))] == [6, 10, 14]


def collapsing(config, job):
    with mock.patch.object(health, "COLLAPSED_COSINE", -1):
        return Level(config)(job)


def test_patience_does_not_hide_a_collapse(patient):
    (outcome,) = run_all(1, partial(collapsing, patient("run", "train.max_collapsed=9")))
    assert "collapsed" in outcome.error(SvfaceError)


def test_scores_compete_across_a_copy_of_the_validation_set_and_not_across_a_swap(patient, pairs, tmp_path):
    copy = shutil.copy(pairs, tmp_path)
    run_all(1, *(Scored(patient(name, f"data.val={copy}"), stop_at=5) for name in ("moved", "swapped")))
    images, same = read_bin(Path(copy))
    write_bin(Path(copy), images[::-1], same[::-1].tolist())
    moved, swapped = run_all(1, Scored(patient("moved")), Scored(patient("swapped", f"data.val={copy}")))
    assert (moved.value.step, moved.value.best.step, moved.value.earlier_bests) == (8, 4, [])
    assert (swapped.value.step, swapped.value.best.step, swapped.value.earlier_bests) == (14, 10, [4])


def test_a_best_of_an_earlier_release_competes_while_its_paths_stay(patient, pairs, tmp_path):
    run_all(1, *(Scored(patient(name), stop_at=5) for name in "ab"))
    for name in "ab":
        progress = Checkpoint.open(folder := folder_at(tmp_path / name, 5)).manifest.progress
        progress.best.inputs = None
        amend(folder, progress)
    other = f"data.val={shutil.copy(pairs, tmp_path)}"
    ended = run_all(1, Scored(patient("a")), Scored(patient("b", other)))
    assert [(each.value.best.step, each.value.earlier_bests) for each in ended] == [(4, []), (10, [4])]


def test_patience_needs_a_validation_set(faces):
    with pytest.raises(InputError, match=r"Set data\.val"):
        configured(faces, "run", "train.patience=2")


def test_a_patience_that_cannot_run_out_is_warned_of(patient):
    too_short, enough = run_all(1, *(Scored(patient(f"run{n}", f"train.steps={n}")) for n in (6, 7)))
    assert "validates 2 times" in too_short.log and "log.validate_every" not in enough.log


def test_the_best_model_is_exported_and_archived_when_the_run_goes_on(patient):
    run = patient("run").out
    ended, further = run_all(1, *(partial(exported, patient("run", f"train.patience={n}")) for n in (2, 3)))
    assert (ended.value.step, further.value.step, further.value.best_onnx) == (8, 16, run / "best/model.onnx")
    assert "That extends the run to step 20" in further.log
    earlier = run / "earlier/step-000000008"
    for model, step in (run, 16), (run / "best", 10), (earlier, 8), (earlier / "best", 4):
        assert (model / "model.onnx").exists() and run_of(model / "model.onnx") == run
        if step in checkpoints(run):
            state = load_model(model)[0].state_dict()
            assert all(torch.equal(x, tensors(run, step)[f"backbone/{name}"]) for name, x in state.items())
    assert {10, 16} <= set(checkpoints(run))

    shutil.rmtree(folder_at(run, 10))
    (lost,) = run_all(1, partial(exported, patient("run", "train.patience=3")))
    assert lost.value.best is None and "of step 10, is not exported" in lost.log


def test_a_users_own_link_named_best_is_left_alone(patient, tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "model.onnx").write_text("mine")
    run_all(1, Scored(patient("run"), stop_at=1))
    (tmp_path / "run/best").symlink_to(theirs)
    (ended,) = run_all(1, partial(exported, patient("run")))
    assert (ended.value.best.name, ended.value.best_onnx) == ("step-000000004", None)
    assert [path.read_text() for path in theirs.iterdir()] == ["mine"]


def test_extending_says_the_rates_that_the_run_then_has(faces, tmp_path):
    def config(name, *keys):
        return configured(faces, tmp_path / name, *keys)

    flat, longer, allow = "train.schedule=constant", "train.steps=14", "checkpoint.allow=train.steps"
    _, refused, allowed, _, constant, same = run_all(
        1, Run(config("a")), Run(config("a", longer)), Run(config("a", longer, allow)),
        Run(config("b", flat)), Run(config("b", flat, longer)), Run(config("b", flat, longer)),
    )  # fmt: skip
    rates = [line["lr"] for line in metrics(tmp_path / "a")]
    told = f"jumps from {rates[9]:.3g} to {rates[10]:.3g} after step 10, and is {rates[13]:.3g} at the end."
    assert told in refused.error(InputError) and told in allowed.log
    assert "to step 14: the learning rate stays at 0.002" in constant.log and "extends" not in same.log
