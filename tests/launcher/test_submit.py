"""What `svface submit` checks and writes. test_slurm.py gives its scripts to a real SLURM."""

import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.datasets import recordio_set
from support.processes import run
from svface.launcher.slurm.sbatch import Request, script
from svface.pipelines.runtime.errors import InputError


def options(**flags):
    lines = script(Request(["train", "smoke"], Path("/logs"), **flags)).splitlines()
    return [line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH ")]


@pytest.mark.quick
def test_flags_become_sbatch_options():
    flags = {"partition": "gpu", "account": "our lab", "time": "1-00:00:00", "sbatch": ["--exclusive"]}
    assert options(nodes=4, gpus_per_node="a100:8", **flags) == [
        "--job-name=svface", "--nodes=4", "--ntasks-per-node=8", "--gres=gpu:a100:8", "--cpus-per-task=6",
        "--partition=gpu", '--account="our lab"', "--time=1-00:00:00", "--signal=USR1@300",
        "--output=/logs/slurm-%j.log", "--open-mode=append", "--requeue", "--exclusive",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("8", 120), ("7:30", 120), ("0:08:00", 120), ("0-0:8", 120), ("0-1", 300), ("0", 300)],
)
def test_a_short_job_gets_its_signal_a_quarter_before_the_end(time, seconds):
    assert f"--signal=USR1@{seconds}" in options(time=time)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"time": "2h"}, "--time: '2h' is not a time limit"),
        ({"time": "5", "signal_seconds": 300}, "--signal-seconds: 300 leaves none"),
        ({"gpus_per_node": "a100"}, "--gpus-per-node: 'a100' is not valid"),
        ({"gpus_per_node": "2", "ranks_per_node": 4}, "--ranks-per-node: is more"),
        ({"name": "a\ntouch b"}, "has a line break"),
        ({"sbatch": ["--time=4"]}, "Use submit's own --time"),
        ({"sbatch": ["-p gpu"]}, "--sbatch: '-p gpu' is not valid"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(InputError, match=message):
        options(**flags)


def in_bash(request):
    """With an srun that prints its arguments."""
    text = "srun() { printf '%s\\0' \"$@\"; }\n" + script(request)
    return subprocess.run(["bash"], input=os.fsencode(text), capture_output=True)


@given(st.lists(st.text(" \n\t'\"$`\\;&|*?~#!%(){}aé=", max_size=12), min_size=1, max_size=4))
def test_arguments_reach_the_ranks_as_typed(words):
    done = in_bash(Request(words, Path("/logs")))
    assert os.fsdecode(done.stdout).split("\0")[-len(words) - 1 : -1] == words


def test_a_set_up_line_that_fails_ends_the_job():
    done = in_bash(Request(["doctor"], Path("/logs"), setup=["echo one # a remark", "false", "echo two"]))
    assert (done.returncode, done.stdout) == (1, b"one\n")


@pytest.mark.parametrize(("saves", "said"), [(True, b"requeue 7\n"), (False, b"")])
def test_a_stopped_job_requeues_itself_only_after_progress(tmp_path, saves, said):
    save = f"mkdir -p {tmp_path}/checkpoints/step-1" if saves else ":"
    slurm = f"SLURM_JOB_ID=7; srun() {{ {save}; return 75; }}; squeue() {{ echo RUNNING; }}"
    done = in_bash(Request(["train"], tmp_path, setup=[slurm, 'scontrol() { echo "$@"; }']))
    assert (done.returncode, done.stdout) == (75, said)
    assert saves or (b"storage that is away" in done.stderr and b"more --time" in done.stderr)


@pytest.mark.parametrize("command", ["bench train smoke data.train=faces", "doctor"])
def test_a_dry_run_prints_the_script_and_writes_nothing(tmp_path, command):
    recordio_set(tmp_path / "faces")
    done = run(["svface", "submit", "--dry-run", "--", *command.split()], tmp_path)
    assert done.stdout.startswith("#!/bin/bash\n") and f" {command}\n" in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["faces"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data.train=faces", "train.stepz=1"], "Did you mean train.steps?"),
        (["data.train=gone"], "gone: does not exist"),
        (["data.train=faces", "--nodes", 5], "do not split evenly over 5 ranks"),
    ],
)
def test_a_run_that_would_fail_is_not_queued(tmp_path, words, message):
    recordio_set(tmp_path / "faces")
    done = run(["svface", "submit", "smoke", *words], tmp_path)
    assert done.returncode == 2 and message in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["faces"]
