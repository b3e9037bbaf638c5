"""What the command does before any work: help, version, completion, and a config's error."""

import pytest
from typer.testing import CliRunner

from support.processes import run
from support.surface import commands
from svface.launcher.cli import app
from svface.pipelines import __version__


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--help"], "compare"),
        (["eval", "-h"], "megaface"),
        (["--version"], f"svface {__version__}"),
        (["train", "smoke", "data.train=x", "train.lrr=1", "--nproc=2"], "Did you mean train.lr?"),
        (["submit", "smoke", "data.train=x", "train.lr=fast"], "'fast' will not do"),
        (["plan", "smoke", "model.name=r5", "--gpus=1", "--identities=9"], "Did you mean r50?"),
        (["detector", "train", "compact"], "data.train: is not set"),
    ],
)
def test_it_answers_without_loading_a_heavy_library(tmp_path, words, said):
    done = run(["svface", *words], tmp_path, PYTHONPROFILEIMPORTTIME=1)
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines() if "import time:" in line}
    assert said in done.stdout + done.stderr and "typer" in loaded
    assert not loaded & {"torch", "numpy", "cv2", "onnx", "matplotlib"}


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ins", ["inspect"]),
        ("eval me", ["megaface"]),
        ("align a b --min-", ["--min-face", "--min-score"]),
        ("train pap", ["paper", "paper-irse"]),
        ("train smoke head.sa", ["head.sample_rate=", "head.sample_rate=..."]),
        ("submit lfw", ["lfw-cpu", "lfw-fiw-cpu"]),
        ("detector train co", ["compact"]),
    ],
)
def test_completion(tmp_path, typed, offered):
    line = {"COMP_WORDS": f"svface {typed}", "COMP_CWORD": len(typed.split())}
    done = run(["svface"], tmp_path, _SVFACE_COMPLETE="complete_bash", **line)
    assert sorted(done.stdout.split()) == offered


@pytest.mark.quick
@pytest.mark.parametrize("command", ["", "eval", *commands(app)])
def test_help_shows_no_type_after_a_flag(command):
    shown = CliRunner().invoke(app, [*command.split(), "--help"])
    assert shown.exit_code == 0 and "--help" in shown.output and "bool" not in shown.output
