"""The defaults that keep a run from collapsing, and the stop of one that does."""

import itertools
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from support.training import Run, assert_identical, checkpoints, configured, metrics, run_all
from svface.pipelines.recognize.task import stranger_cosine
from svface.pipelines.runtime.errors import Stopped, SvfaceError

STORED = Path(__file__).parent / "format_1"
DEFAULTS = "loss.fixed=null", "train.warmup=null"


@dataclass
class Collapsed(Run):
    """All embeddings get one large offset."""

    def meddle(self, task):
        task.network.register_forward_hook(lambda _, inputs, embeddings: embeddings + 100)


def test_the_measure_is_the_mean_cosine_of_pairs_with_different_labels():
    embeddings, labels = torch.randn(7, 5, generator=torch.Generator().manual_seed(0)), [0, 0, 1, 2, 2, 2, 3]
    pairs = [(a, b) for a, b in itertools.combinations(range(7), 2) if labels[a] != labels[b]]
    expected = sum(F.cosine_similarity(embeddings[a], embeddings[b], dim=0) for a, b in pairs) / len(pairs)
    torch.testing.assert_close(stranger_cosine(embeddings, torch.tensor(labels)), expected)
    assert stranger_cosine(embeddings, torch.zeros(7)) == 0


def test_a_collapse_stops_all_ranks_and_a_restart_does_not_reset_its_count(faces, tmp_path):
    def config(name):
        return configured(faces, tmp_path / name, "train.warmup=2", "train.max_collapsed=8")

    cut, failed, again, healthy = run_all(
        2,
        Collapsed(config("run"), stop_at=6),
        Collapsed(config("run")),
        Collapsed(config("run")),
        Run(config("sound")),
    )
    assert cut.error(Stopped) and healthy.value.step == 10
    assert "collapsed: for 8 steps, up to step 10" in failed.error(SvfaceError) == again.error(SvfaceError)
    assert checkpoints(tmp_path / "run") == [6]  # or the last step's would pass for a finished run


def test_a_new_run_has_the_fixed_boost_and_a_warm_up(faces, tmp_path):
    default = configured(faces, tmp_path / "default", *DEFAULTS, "train.steps=30")
    stated = configured(faces, tmp_path / "stated", "loss.fixed=true", "train.warmup=3", "train.steps=30")
    assert run_all(1, Run(default, stop_at=2), Run(default), Run(stated))[1].value.step == 30
    assert_identical(default.out, stated.out)
    assert [line["lr"] for line in metrics(default.out)[:3]] == pytest.approx([0.002 / 3, 0.004 / 3, 0.002])


def test_a_released_run_resumes_without_either(tmp_path):
    def stored(name, *more):
        folder = shutil.copytree(STORED, tmp_path / name)
        return configured(folder / "data", folder / "run", "head.sample_rate=0.5", *more)

    default, stated = stored("default", *DEFAULTS), stored("stated")
    assert run_all(1, Run(default, stop_at=2), Run(default), Run(stated))[1].value.step == 10
    assert_identical(default.out, stated.out)


def test_a_run_that_ends_collapsed_fails_after_fewer_steps(faces, tmp_path):
    late, brief = (
        configured(faces, tmp_path / str(most), f"train.max_collapsed={most}") for most in (40, 41)
    )
    failed, passed = run_all(1, Collapsed(late), Collapsed(brief))
    assert "collapsed: for 10 steps" in failed.error(SvfaceError) and passed.value.step == 10
