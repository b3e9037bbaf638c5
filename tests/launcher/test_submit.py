"""What `svface submit` checks and writes. test_slurm.py gives its scripts to a real SLURM."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.datasets import recordio_set
from support.processes import run
from svface.launcher.cli.options import face_config
from svface.launcher.slurm.sbatch import Request, SweepMember, script
from svface.launcher.slurm.sweep import combinations, folder_name
from svface.pipelines.recognize.host_memory import host_memory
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


def in_bash(request, before=""):
    """With an srun that prints its arguments."""
    text = before + "srun() { printf '%s\\0' \"$@\"; }\n" + script(request)
    return subprocess.run(["bash"], input=os.fsencode(text), capture_output=True)


@given(st.lists(st.text(" \n\t'\"$`\\;&|*?~#!%(){}aé=", max_size=12), min_size=1, max_size=4))
def test_arguments_reach_the_ranks_as_typed(words):
    done = in_bash(Request(words, Path("/logs")))
    assert os.fsdecode(done.stdout).split("\0")[-len(words) - 1 : -1] == words


TEXT = st.text(" \n'\"$`\\;&|*?~#%()/.,=aé", max_size=120)


@given(st.lists(TEXT, min_size=2, max_size=2, unique=True))
def test_a_sweeps_values_stay_text_in_the_script_and_in_folder_names(values):
    names = [folder_name([f"log.project={value}"]) for value in values]
    assert len(set(names)) == 2 and all(re.fullmatch(r"log\.project=[\w.%~]{0,200}", name) for name in names)
    members = [SweepMember([value], Path("/runs", value), []) for value in values]
    done = in_bash(Request(["train"], Path("/logs"), members=members), "SLURM_ARRAY_TASK_ID=1\n")
    assert os.fsdecode(done.stdout).split("\0")[-3:-1] == ["train", values[1]] and not done.stderr


def test_a_sweep_has_every_combination_and_a_list_is_one_value():
    assert combinations(["seed=1, 2", "resize.sides=[64,88],[]"], []) == [
        (f"seed={seed}", f"resize.sides={sides}") for seed in "12" for sides in ("[64,88]", "[]")
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("smoke data.train=faces --sweep seed", "'seed' is not valid"),
        ("smoke data.train=faces --sweep seed=1,1", "different values"),
        ("smoke data.train=faces --sweep seed=1,2 seed=3", "seed is given twice"),
        ("smoke data.train=faces --sweep out=a,b", "its own folder"),
        ("smoke data.train=faces --sweep train.lr=0.1,fast", "train.lr: 'fast' will not do"),
        ("smoke --sweep data.train=faces,gone", "gone: does not exist"),
        ("smoke data.train=faces out=old --sweep seed=1,2", "old: holds a run"),
        ("--sweep seed=1,2 -- doctor", "is for `train`"),
        ("smoke" + "".join(f" --sweep key{n}=1,2" for n in range(40)), "over the limit of 1,000"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_sweep_with_one_bad_member_is_not_queued(svface, tmp_path, words, message):
    recordio_set(tmp_path / "faces", people=10)
    (tmp_path / "old").mkdir()
    (tmp_path / "old/config.yaml").touch()
    with pytest.raises(InputError, match=message):
        svface("submit", *words.split())
    assert not (tmp_path / "runs").exists()


def test_a_set_up_line_that_fails_ends_the_job():
    done = in_bash(Request(["doctor"], Path("/logs"), setup=["echo one # a remark", "false", "echo two"]))
    assert (done.returncode, done.stdout) == (1, b"one\n")


def ended(tmp_path, srun, comment="(null)", restarts=0):
    """What the script asks of a SLURM whose job is still running, after `srun` as a shell function."""
    (data := tmp_path / "data").mkdir()
    (data / "train.rec").write_text("faces")
    slurm = [
        f"SLURM_JOB_ID=7 SLURM_RESTART_COUNT={restarts}; srun() {{ cd {tmp_path}; {srun}; }}",
        f"squeue() {{ [[ $5 == %T ]] && echo RUNNING || echo '{comment}'; }}",
        'scontrol() { echo "$@"; }',
    ]
    return in_bash(Request(["train"], tmp_path, setup=slurm, run=tmp_path / "run", inputs=[data]))


SAVES, REQUEUE = "mkdir -p run/checkpoints/step-1; return 75", "requeue 7"
IN_OUTAGE = "touch $SVFACE_JOB_NOTES/outage; return 75"


@pytest.mark.parametrize(
    ("srun", "state", "asked"),
    [
        (SAVES, {}, [REQUEUE]),
        ("touch $SVFACE_JOB_NOTES/progress; return 75", {}, [REQUEUE]),
        ("return 75", {}, []),
        (IN_OUTAGE, {}, ["update JobId=7 Comment=svface-outages=1", REQUEUE]),
        (
            IN_OUTAGE,
            {"comment": "a b svface-outages=3"},
            ["update JobId=7 Comment=a b svface-outages=4", REQUEUE],
        ),
        (IN_OUTAGE, {"comment": "svface-outages=20"}, []),
        (SAVES, {"comment": "mine svface-outages=20"}, ["update JobId=7 Comment=mine", REQUEUE]),
        ("rm data/*; return 2", {"restarts": 1}, ["update JobId=7 Comment=svface-outages=1", REQUEUE]),
        ("rm data/*; return 2", {}, []),
        ("return 2", {"restarts": 1}, []),
        ("rm data/*; return 0", {"restarts": 1}, []),
    ],
)
def test_a_job_requeues_itself_after_progress_and_in_an_outage(tmp_path, srun, state, asked):
    done = ended(tmp_path, srun, **state)
    assert (done.returncode, done.stdout.decode().splitlines()) == (int(srun.split()[-1]), asked)
    assert (b"not requeued" in done.stderr) == (done.returncode == 75 and not asked)


@pytest.mark.parametrize("restarts", [0, 1])
def test_only_the_first_start_makes_the_folder(tmp_path, restarts):
    assert ended(tmp_path, "echo $SVFACE_JOB_RESUMES", restarts=restarts).stdout == b"%d\n" % restarts
    assert (tmp_path / "run").exists() == (not restarts)


@pytest.mark.parametrize("command", ["bench train smoke data.train=faces", "doctor"])
def test_a_dry_run_prints_the_script_and_writes_nothing(tmp_path, command):
    recordio_set(tmp_path / "faces")
    done = run(["svface", "submit", "--dry-run", "--", *command.split()], tmp_path)
    assert done.stdout.startswith("#!/bin/bash\n") and f" {command}\n" in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["faces"]


def test_a_run_asks_for_memory_and_staging_unless_the_user_has_chosen(svface, tmp_path, monkeypatch):
    recordio_set(tmp_path / "faces", people=10)
    (sinfo := tmp_path / "bin" / "sinfo").parent.mkdir()
    sinfo.write_text("#!/bin/sh\nprintf 'gpu* 500000\\ngpu* 9000\\nsmall 20000\\nuntracked 1\\n'")
    sinfo.chmod(0o755)
    monkeypatch.setenv("PATH", f"{sinfo.parent}{os.pathsep}{os.environ['PATH']}")

    def asked(*words):
        text = svface("submit", "smoke", "data.train=faces", "--gpus-per-node", 2, "--dry-run", *words).out
        return re.findall(r"#SBATCH (--mem\S*)", text), re.findall(r"data\.stage=(\S*)", text)

    (memory,), staging = asked()
    assert 32 << 10 < int(memory.removeprefix("--mem=").removesuffix("M")) < 33 << 10 and staging == ["auto"]
    assert asked("--partition", "small")[0] == ["--mem=0"] and asked("--partition", "untracked")[0] == []
    assert asked("--sbatch=--mem-per-cpu=2G", "data.stage=null") == (["--mem-per-cpu=2G"], ["null"])


def test_the_memory_asked_for_holds_a_copy_of_a_ranks_part_of_the_head():
    config = face_config("webface42m-r100", ["data.train=faces"])
    few, many = (host_memory(config, identities, 8, on_gpus=True) for identities in (8, 80_000_008))
    assert many - few == pytest.approx(10_000_000 * 512 * 4 * 2, rel=0.01)  # centres and momentum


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
