"""Importing torch takes seconds, so a command that computes nothing with it must not import it."""

import shutil
import sys
from itertools import product
from pathlib import Path

import pytest

from support.processes import run
from svface.pipelines.recognize.head_settings import MARGINS, LossSettings
from svface.pipelines.recognize.loss import build_loss
from svface.pipelines.recognize.preflight import is_usual

STORED = Path(__file__).parents[1] / "pipelines"
COMMAND = """
import atexit, sys
atexit.register(lambda: print("torch imported:", "torch" in sys.modules))
from svface.launcher.cli import main
main()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(STORED / "train/format_1", tmp_path_factory.mktemp("start") / "work")
    (folder / "run/config.yaml").write_text("seed: 0\n")
    shutil.copy(STORED / "models/model_v1.safetensors", folder / "run/model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("train smoke data.train=data train.lr=fast", 2, "train.lr"),
        ("report run", 0, "report.html"),
        ("submit smoke data.train=data out=queued --dry-run", 0, "#SBATCH"),
    ],
)
def test_torch_is_not_imported(folder, line, code, said):
    done = run([sys.executable, "-c", COMMAND, *line.split()], folder)
    assert done.returncode == code and said in done.stdout + done.stderr, done.stderr
    assert "torch imported: False" in done.stdout


def test_a_loss_that_submit_does_not_try_builds_in_silence(caplog):
    losses = [
        LossSettings(margin=margin, m=m) for margin, m in product(MARGINS, (None, -0.1, 0, 0.5, 1, 1.1))
    ]
    assert [build_loss(loss, 10) for loss in filter(is_usual, losses)] and not caplog.records
