"""A seed means the same in every release. These literals are what release 0.1.0 gives."""

import json
from pathlib import Path

import numpy as np
import pytest

from support.processes import run
from svface.pipelines.data.loading.order import sample_indices

DATA = Path(__file__).parents[1] / "pipelines" / "train" / "format_1" / "data"
LOSS_CURVE = [
    12.7335,
    12.1015,
    10.8503,
    6.6031,
    7.0813,
    7.4061,
    5.1999,
    1.884,
    2.3981,
    3.7753,
    3.5402,
    3.3816,
]


@pytest.mark.parametrize(
    ("seed", "position", "images", "expected"),
    [
        (0, 0, 9525, [3510, 8091, 1324, 7311, 1386, 9041, 7842, 6096]),
        (0, 9525, 9525, [8021, 7529, 640, 8018, 8090, 2385, 2076, 7307]),
        (7, 0, 42474557, [12635135, 27161985, 19580392, 39879462, 6475439, 15234727, 31146976, 7462395]),
    ],
)
def test_an_epoch_starts_with_the_same_samples(seed, position, images, expected):
    assert sample_indices(seed, position + np.arange(8), images).tolist() == expected


def test_a_seeded_run_has_the_same_loss_curve(tmp_path):
    """It holds the weights' start, the order, augmentation, dropout, class sampling and the schedule."""
    keys = (
        "seed=3 train.batch=12 train.steps=12 train.lr=0.005 train.precision=float32 log.every=1 "
        "model.dropout=0.2 head.sample_rate=0.9 data.augment.erase=0.3 loss.fixed=false"
    )
    done = run(["svface", "train", "smoke", f"data.train={DATA}", "out=run", *keys.split()], tmp_path)
    assert done.returncode == 0, done.stderr
    lines = (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()
    # Processors round differently, and twelve steps amplify that. Another seed is off by whole units.
    assert [json.loads(line)["loss"] for line in lines] == pytest.approx(LOSS_CURVE, abs=0.05)
