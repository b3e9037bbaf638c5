"""Jobs on a real SLURM of two nodes."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from support.cleaning import face, people, pooling_model, write_files
from support.datasets import recordio_set
from support.light_job import COMMAND
from support.models import pairs_bin
from support.photos import portraits
from support.processes import environment, run, wait_until
from support.training import BASE, NOISY, Run, assert_identical, configured, run_all
from svface.pipelines.prepare.inspect import inspect_data

CLUSTER = Path(__file__).parents[2] / "scripts" / "slurm-cluster"
UNAVAILABLE = 77


@pytest.fixture(scope="module")
def slurm():
    """Runs a command on the cluster, which lasts until its standard input closes."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    hold = [CLUSTER, "bash", "-c", 'echo "$SLURM_CONF"; cat']
    with subprocess.Popen(hold, env=environment(), text=True, **pipes) as cluster:
        if not (conf := cluster.stdout.readline().strip()):
            reason = cluster.stderr.read().strip()
            assert cluster.wait() == UNAVAILABLE, reason
            pytest.skip(f"a private SLURM {reason}")

        def call(*command, folder="/", code=0):
            done = run(["nsenter", "--net", "--target", cluster.pid, *command], folder, SLURM_CONF=conf)
            assert done.returncode == code, done.stderr
            return done

        yield call
        cluster.communicate()


def test_a_job_goes_on_after_its_time_limit_and_after_pre_emption(slurm, tmp_path):
    folder = tmp_path / 'it\'s "$HOME" 100%j'
    faces, out = recordio_set(folder / "faces", people=41, shots=2, side=16), folder / "run"
    settings = *NOISY, "train.steps=200", "checkpoint.every=1000"
    submit = "svface", "submit", BASE, f"data.train={faces}", f"out={out}", *settings, "--nodes", 2, "--json"
    queued = json.loads(slurm(*submit, "--time", 30, folder=folder).stdout)
    job, log = queued["job_id"], Path(queued["log"])

    def said():
        return log.read_text() if log.exists() else ""

    def state():
        return re.search(r"JobState=(\w+)", slurm("scontrol", "show", "job", job).stdout)[1]

    def wait_for_steps(start):
        def stepping():
            assert state() != "FAILED", said()
            return "".join(said().split("Training small")[start:]).count("loss") > 1

        wait_until(stepping)

    wait_for_steps(start=1)
    slurm("scancel", "--signal=USR1", job)  # what SLURM sends before the time limit
    wait_for_steps(start=2)
    slurm("scancel", "--signal=STOP", job)  # so that it cannot finish first; pre-emption sends SIGCONT
    slurm("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
    wait_until(lambda: state() in ("COMPLETED", "FAILED"))

    assert state() == "COMPLETED", said()
    assert "Restarts=2" in slurm("scontrol", "show", "job", job).stdout and "PREEMPTION" in said()
    stops = re.findall(r"Stopped and saved at step (\d+)", said())
    assert len(stops) == 2 and stops == re.findall(r"Resuming from step (\d+)", said())
    assert (out / "model.onnx").exists()
    run_all(2, Run(configured(faces, tmp_path / "undisturbed", *settings)))
    assert_identical(out, tmp_path / "undisturbed")


def test_a_job_outlasts_a_volume_that_is_away_at_its_requeued_start(slurm, tmp_path):
    faces, volume = recordio_set(tmp_path / "faces", people=41, shots=2, side=16), tmp_path / "volume"
    settings = f"data.train={faces}", f"out={volume}/run", "train.steps=1000000", "data.outage_seconds=0"
    submit = "svface", "submit", BASE, *settings, "--logs", tmp_path, "--no-check-data", "--json"
    queued = json.loads(slurm(*submit, folder=tmp_path).stdout)
    job, log = queued["job_id"], Path(queued["log"])

    def wait_for(text):
        wait_until(lambda: log.exists() and text in log.read_text())

    wait_for("loss")
    slurm("scancel", "--signal=USR1", job)
    wait_until(lambda: "Restarts=1" in slurm("scontrol", "show", "job", job).stdout)
    hidden = volume.rename(tmp_path / "unmounted")
    wait_until(lambda: "Restarts=2" in slurm("scontrol", "show", "job", job).stdout)
    assert "run: is missing or empty" in log.read_text() and not volume.exists()
    hidden.rename(volume)
    wait_for("Resuming from step")
    slurm("scancel", job)
    wait_until(lambda: not slurm("squeue", "--noheader").stdout)


def test_the_members_of_a_sweep_requeue_on_their_own_and_are_ranked(slurm, tmp_path):
    faces, out = recordio_set(tmp_path / "it's $HOME", people=41, shots=2, side=16), tmp_path / "sweep"
    pairs_bin(tmp_path / "dev.bin")
    settings = "data.val=dev.bin", f"out={out}", "train.steps=300", "--time", 30, "--json"
    sweep = "--sweep", "train.lr=0,0.002", "--sweep", f"data.train={faces.name}"
    queued = json.loads(slurm("svface", "submit", BASE, *settings, *sweep, folder=tmp_path).stdout)
    logs = [Path(member["log"]) for member in queued["members"]]

    # The last member has the id of the whole array. The first stands still meanwhile, so it is still there.
    signals = {0: "STOP", 1: "USR1"}

    def signal_those_that_train():
        for number in list(signals):
            if logs[number].exists() and "fits the allocation" in logs[number].read_text():
                slurm("scancel", f"--signal={signals.pop(number)}", f"{queued['job_id']}_{number}")
        return not signals

    wait_until(signal_those_that_train)
    wait_until(lambda: "Restarts=1" in slurm("scontrol", "show", "job", f"{queued['job_id']}_1").stdout)
    assert "Restarts=0" in slurm("scontrol", "show", "job", f"{queued['job_id']}_0").stdout
    slurm("scancel", "--signal=CONT", f"{queued['job_id']}_0")
    wait_until(lambda: not slurm("squeue", "--noheader").stdout)

    assert ["Resuming from step" in log.read_text() for log in logs] == [False, True]
    ranking = json.loads(slurm("svface", "report", out, "--json").stdout)["ranking"]
    assert {each["run"] for each in ranking} == {
        f"train.lr={lr},data.train=it%27s%20%24HOME" for lr in (0, 0.002)
    }
    assert ranking[0]["best"] >= ranking[1]["best"] and ranking[0]["loss"] != ranking[1]["loss"]
    assert [(each["step"], each["finished"]) for each in ranking] == [(300, True)] * 2


def test_an_alignment_is_queued_and_shared_by_two_nodes(slurm, tmp_path):
    portraits(tmp_path / "photos", "abc", shots=25)
    submit = "svface", "submit", "--nodes", 2, "--json", "--", "align", "photos", "crops", "--side", 120
    queued = json.loads(slurm(*submit, folder=tmp_path).stdout)
    wait_until(lambda: not slurm("squeue", "--noheader").stdout)
    assert "Aligned 75 photos of 3 identities" in Path(queued["log"]).read_text()
    assert inspect_data(tmp_path / "crops").sizes == {"120x120": 75}


def test_a_cleaning_is_queued_and_shared_by_two_nodes(slurm, tmp_path):
    pooling_model(tmp_path / "model.onnx")
    write_files(tmp_path / "data", people() | {"p00/stranger.jpg": face(999, 0)})
    submit = "svface", "submit", "--nodes", 2, "--json", "--", "clean", "model.onnx", "data", "out"
    queued = json.loads(slurm(*submit, folder=tmp_path).stdout)
    wait_until(lambda: not slurm("squeue", "--noheader").stdout)
    assert "Wrote 150 images of 30 identities" in Path(queued["log"]).read_text()


@pytest.mark.parametrize("pmi", ["none", "pmi2"])
def test_srun_joins_its_tasks_with_or_without_pmi(slurm, tmp_path, pmi):
    done = slurm("srun", "--nodes=2", f"--mpi={pmi}", *COMMAND, "steps", folder=tmp_path)
    assert json.loads(done.stdout)["sum"] == 1 + 2


def test_an_interactive_shell_runs_alone_but_a_step_started_from_it_does_not(slurm, tmp_path):
    job = shlex.join([*COMMAND, "steps"])
    typed = f"(( SLURM_PROCID )) || {{ {job} > alone; srun --overlap {job} > joined; true; }}"
    shell = "srun", "--nodes=2", "--pty", "bash", "-c", typed
    slurm("script", "--quiet", "--return", "--command", shlex.join(shell), "/dev/null", folder=tmp_path)
    assert [json.loads((tmp_path / name).read_text())["sum"] for name in ("alone", "joined")] == [1, 1 + 2]


def test_tasks_that_would_each_start_a_run_are_refused_once(slurm, tmp_path):
    done = slurm("srun", "--nodes=2", *COMMAND, "steps", 2, folder=tmp_path, code=2)
    assert done.stderr.count("--nproc: 2 ranks have been started already") == 1
    assert not list(tmp_path.iterdir())
