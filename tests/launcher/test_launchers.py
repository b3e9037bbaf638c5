"""The light job under each real launcher."""

import json
import os
import signal
import socket

import pytest

from support.light_job import COMMAND
from support.processes import BIN, Running, free_port, is_gone, rank_pids, run, wait_until

CORES = len(os.sched_getaffinity(0))
needs_mpi = pytest.mark.skipif(not (BIN / "mpirun").exists(), reason="needs mpirun: install the dev extra")


def check_two_ranks(output):
    (line,) = [line for line in output.splitlines() if line.startswith("{")]
    result = json.loads(line)
    assert result["sum"] == 1 + 2
    for rank in result["ranks"]:
        assert rank["local"] == 2
        assert rank["threads"] <= max(1, CORES // 2)


def test_nproc_jobs_run_side_by_side_and_ctrl_c_stops_one_while_it_starts(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    with (
        Running([*COMMAND, "steps", 2], tmp_path / "a") as finishing,
        Running([*COMMAND, "stuck_start", 2], tmp_path / "b") as starting,
    ):
        starting.wait_until(lambda: len(starting.descendants()) == 2)
        ranks = starting.descendants()
        os.killpg(starting.process.pid, signal.SIGINT)
        stopped = starting.finish()
        check_two_ranks(finishing.finish().stdout)
    assert stopped.returncode == 75
    assert "Stopped while starting" in stopped.stderr and "Traceback" not in stopped.stderr
    assert all(is_gone(rank.pid) for rank in ranks)


def test_nproc_shows_the_stack_of_a_rank_that_holds_the_interpreter(tmp_path):
    done = run([*COMMAND, "hold:1", 2], tmp_path, SVFACE_HANG_TIMEOUT=3)
    assert done.returncode == 1
    assert done.stderr.startswith(f"No answer from rank 1 on {socket.gethostname()} for 3 s")
    assert "in hold_the_interpreter" in done.stderr
    assert all(map(is_gone, rank_pids(tmp_path)))


@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_nproc_leaves_no_process_after_a_kill(tmp_path, victim):
    with Running([*COMMAND, "endless", 2], tmp_path, TMPDIR=tmp_path) as job:
        job.wait_until(lambda: len(rank_pids(tmp_path)) == 2)
        os.kill(rank_pids(tmp_path)[1] if victim == "rank" else job.process.pid, signal.SIGKILL)
        done = job.finish()
    wait_until(lambda: all(map(is_gone, rank_pids(tmp_path))))
    if victim == "rank":
        assert done.returncode == 1
        assert done.stderr == "Rank 1 was killed by SIGKILL. That often means too little memory.\n"


def test_two_torchrun_nodes_start_again_after_a_rank_dies(tmp_path):
    command = [
        "torchrun", "--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d", "--local-addr=127.0.0.1",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--no-python", *COMMAND, "die_once:1",
    ]  # fmt: skip
    with Running(command, tmp_path) as first, Running(command, tmp_path) as second:
        nodes = first.finish(), second.finish()
    assert [node.returncode for node in nodes] == [0, 0], nodes
    assert (tmp_path / "died").exists()
    check_two_ranks(nodes[0].stdout + nodes[1].stdout)


def test_ranks_save_when_a_signal_kills_torchrun(tmp_path):
    command = ["torchrun", "--nproc-per-node=2", f"--master-port={free_port()}", "--no-python", *COMMAND]
    with Running([*command, "endless"], tmp_path) as job:
        job.wait_until(lambda: len(rank_pids(tmp_path)) == 2)
        job.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: all(map(is_gone, rank_pids(tmp_path))))
        said = job.finish().stderr
    assert f"Stopped at step {(tmp_path / 'saved-1').read_text()}.\n" in said and "No answer" not in said


@needs_mpi
def test_mpirun_joins_its_ranks(tmp_path):
    done = run(["mpirun", "-n", 2, *COMMAND, "steps"], tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    check_two_ranks(done.stdout)


@needs_mpi
def test_mpirun_passes_a_signal_on_and_exits_as_stopped(tmp_path):
    with Running(["mpirun", "-n", 2, *COMMAND, "endless"], tmp_path) as job:
        job.wait_until(lambda: len(rank_pids(tmp_path)) == 2)
        job.process.terminate()
        done = job.finish()
    assert done.returncode == 75
    assert done.stderr == f"Stopped at step {(tmp_path / 'saved-1').read_text()}.\n"


@needs_mpi
def test_a_config_error_on_all_ranks_is_told_once(tmp_path):
    done = run(["mpirun", "-n", 2, "svface", "train", "smoke", "train.stepz=1"], tmp_path)
    assert done.returncode == 2
    assert done.stderr == "train.stepz: is not a config key. Did you mean train.steps?\n"
