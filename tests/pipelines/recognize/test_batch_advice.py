import shutil
from pathlib import Path

import pytest

from svface import FaceConfig, load_config


@pytest.mark.parametrize(
    ("preset", "overrides", "rate"),
    [
        ("ms1mv3-r50", ["train.batch=128"], 0.0125),
        ("ms1mv3-r50-fast", ["train.batch=4096"], 0.006),
        ("ms1mv3-r50", ["train.batch=128", "train.lr=0.1"], 0.1),
        ("ms1mv3-r50", ["train.batch=2048"], 0.1),
        ("ms1mv3-r50", [], 0.1),
    ],
)
def test_a_presets_rate_follows_a_much_changed_batch(preset, overrides, rate, tmp_path):
    assert load_config(FaceConfig, preset, ["data.train=x", f"out={tmp_path}", *overrides]).train.lr == rate


def test_a_run_that_has_begun_keeps_its_rate(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "train/format_1/run", run := tmp_path / "run")
    config = load_config(FaceConfig, "ms1mv3-r50", ["data.train=x", f"out={run}", "train.batch=8"])
    assert config.train.lr == 0.002
