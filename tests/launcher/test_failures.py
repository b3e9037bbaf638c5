"""What the ranks do among themselves when one fails, with no launcher to clean up after them."""

import json
import os
import signal
import socket
import time

import pytest

from support.forked_ranks import by_hand, forked_ranks
from support.processes import free_port, rank_pids, wait_until

HOST = socket.gethostname()
QUICK = {"SVFACE_HANG_TIMEOUT": 3}


def test_rank_0_tells_the_exception_of_another_rank(tmp_path):
    with forked_ranks(tmp_path, "raise:2", by_hand(3)) as ranks:
        assert ranks.finish() == [1, 1, 1]
    first, *trace = ranks.said(0).splitlines()
    assert first == f"Rank 2 on {HOST} failed: ZeroDivisionError: division by zero"
    assert any("light_job.py" in line for line in trace)
    assert ranks.said(1) == ranks.said(2) == ""


def test_bad_input_on_one_rank_names_it_and_has_no_traceback(tmp_path):
    with forked_ranks(tmp_path, "refuse:1", by_hand(2)) as ranks:
        assert ranks.finish() == [2, 2]
    assert ranks.said(0) + ranks.said(1) == f"Rank 1 on {HOST}: some.file: is wrong. Mend it.\n"


@pytest.mark.parametrize(("victim", "speaker"), [(2, 0), (0, 1)])
def test_a_killed_rank_is_named_and_not_those_that_lose_it(tmp_path, victim, speaker):
    with forked_ranks(tmp_path, f"die:{victim}", by_hand(3)) as ranks:
        assert ranks.finish() == [-signal.SIGKILL if rank == victim else 1 for rank in range(3)]
    assert ranks.said(speaker).startswith(f"No answer from rank {victim} on {HOST}.")
    assert "".join(map(ranks.said, range(3))).count("\n") == 1


def test_a_rank_that_spins_in_a_step_is_named_with_its_stack(tmp_path):
    with forked_ranks(tmp_path, "spin:1", by_hand(2, **QUICK)) as ranks:
        assert ranks.finish() == [1, 1]
    summary, culprit, waiter = ranks.said(0).split("Stack of ")
    assert summary.startswith(f"The job hangs in rank 1 on {HOST}: no progress for 3 s.")
    assert culprit.startswith("rank 1") and "in compute" in culprit
    assert waiter.startswith("rank 0") and "in all_reduce" in waiter


def test_a_lone_rank_that_waits_for_ever_outside_a_step_is_found(tmp_path):
    with forked_ranks(tmp_path, "stuck_start", [{"SVFACE_HANG_TIMEOUT": 1}]) as ranks:
        assert ranks.finish() == [1]
    assert "in wait_for_ever" in ranks.said(0)


def test_a_frozen_rank_0_is_named_and_killed_though_it_holds_the_store(tmp_path):
    with forked_ranks(tmp_path, "freeze:0", by_hand(2, **QUICK)) as ranks:
        assert ranks.finish() == [-signal.SIGKILL, 1]
    assert ranks.said(1).startswith(f"No answer from rank 0 on {HOST}")


def test_long_work_on_one_rank_is_no_hang(tmp_path):
    with forked_ranks(tmp_path, "slow_start", by_hand(2, **QUICK)) as ranks:
        assert ranks.finish() == [0, 0], ranks.said(0)


def test_a_suspended_job_has_not_hung(tmp_path):
    with forked_ranks(tmp_path, "until_told", by_hand(2, **QUICK)) as ranks:
        wait_until(lambda: len(rank_pids(tmp_path)) == 2)
        for number, seconds in (signal.SIGSTOP, 4), (signal.SIGCONT, 1):
            for pid in rank_pids(tmp_path):
                os.kill(pid, number)
            time.sleep(seconds)
        (tmp_path / "go").touch()
        assert ranks.finish() == [0, 0], ranks.said(0)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP])
def test_a_signal_to_one_rank_stops_all_at_the_same_step(tmp_path, number):
    with forked_ranks(tmp_path, "endless", by_hand(3)) as ranks:
        wait_until(lambda: len(rank_pids(tmp_path)) == 3)
        os.kill(rank_pids(tmp_path)[2], number)
        assert ranks.finish() == [75, 75, 75]
    (step,) = {(tmp_path / f"saved-{rank}").read_text() for rank in range(3)}
    assert [ranks.said(rank) for rank in range(3)] == [f"Stopped at step {step}.\n", "", ""]


def test_a_signal_does_not_wait_for_a_long_start(tmp_path):
    with forked_ranks(tmp_path, "stuck_start", by_hand(2)) as ranks:
        wait_until((tmp_path / "pid-1").exists)
        ranks.processes[1].terminate()  # it waits in a collective, where Python runs no handler
        assert ranks.finish() == [75, 75]
    assert ranks.said(0).startswith("Stopped while starting")


def test_missing_ranks_are_named(tmp_path):
    places = by_hand(5, SVFACE_JOIN_TIMEOUT=3)
    with forked_ranks(tmp_path, "steps", [places[0], places[2]]) as ranks:
        assert ranks.finish() == [1, 1]
    assert ranks.said(0).startswith(
        "Of 5 ranks, ranks 1, 3-4 did not join the rendezvous at 127.0.0.1 within 3 s."
    )


def test_a_missing_rank_0_is_named_with_its_address(tmp_path):
    place = by_hand(2, SVFACE_JOIN_TIMEOUT=1)[1]
    with forked_ranks(tmp_path, "steps", [place]) as ranks:
        assert ranks.finish() == [1]
    assert f"did not find rank 0 at 127.0.0.1, port {place['MASTER_PORT']}, within 1 s" in ranks.said(0)


def test_a_wrong_interface_is_named_with_the_right_one(tmp_path):
    places = by_hand(2)
    places[1]["GLOO_SOCKET_IFNAME"] = "virbr9"
    with forked_ranks(tmp_path, "steps", places) as ranks:
        assert ranks.finish() == [1, 1]
    assert ranks.said(0).startswith(
        f"Rank 1 on {HOST}: The rendezvous succeeded, but the first collective failed"
    )
    assert "GLOO_SOCKET_IFNAME is virbr9" in ranks.said(0)
    assert "try GLOO_SOCKET_IFNAME=lo" in ranks.said(0)


def test_a_taken_port_is_bad_input(tmp_path):
    places = by_hand(2)
    with (
        socket.create_server(("127.0.0.1", places[0]["MASTER_PORT"])),
        forked_ranks(tmp_path, "steps", places[:1]) as ranks,
    ):
        assert ranks.finish() == [2]
    assert ranks.said(0).startswith(f"MASTER_PORT: {places[0]['MASTER_PORT']} is taken")


def test_two_slurm_jobs_with_one_port_keep_apart(tmp_path):
    step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 1, "MASTER_PORT": free_port()}
    first, second = (
        [step | {"SLURM_JOB_ID": job, "SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in range(2)]
        for job in (7, 8)
    )
    with forked_ranks(tmp_path / "a", "until_told", first) as a:
        wait_until(lambda: len(rank_pids(a.folder)) == 2)
        with forked_ranks(tmp_path / "b", "steps", second) as b:
            assert b.finish() == [0, 0], b.said(0)
        (a.folder / "go").touch()
        assert a.finish() == [0, 0], a.said(0)
    for job in a, b:
        assert {rank["folder"] for rank in json.loads(job.said(0))["ranks"]} == {job.folder.name}
