import pytest

from svface import FaceConfig, load_config
from svface.pipelines.recognize.batch_advice import kept_rate_advice


@pytest.mark.parametrize(
    ("preset", "overrides", "rate"),
    [
        ("ms1mv3-r50", ["train.batch=128"], "0.0125"),
        ("ms1mv3-r50-fast", ["train.batch=4096"], "0.006"),
        ("ms1mv3-r50", ["train.batch=128", "train.lr=0.1"], None),
        ("ms1mv3-r50", ["train.batch=2048"], None),
        ("ms1mv3-r50", [], None),
    ],
)
def test_a_changed_batch_with_the_presets_rate_gets_the_scaled_one(preset, overrides, rate):
    overrides = ["data.train=faces", *overrides]
    advice = list(kept_rate_advice(load_config(FaceConfig, preset, overrides), preset, overrides))
    assert [f"gives train.lr={rate}." in line for line in advice] == [True] * bool(rate)
