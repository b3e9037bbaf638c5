"""`svface tune` and its supervisors, with real processes."""

import json

from support.datasets import recordio_set
from support.forked_ranks import by_hand
from support.light_trials import COMMAND
from support.processes import Running, is_gone, run, wait_until


def wait_for_all_to_be_gone(folder, count):
    pids = [int(path.name.removeprefix("pid-")) for path in folder.glob("pid-*")]
    assert len(pids) == count
    wait_until(lambda: all(map(is_gone, pids)))


def test_a_lone_rank_may_raise_or_crash(tmp_path):
    raised, crashed = json.loads(run([*COMMAND, 1, "raise", "crash"], tmp_path).stdout)
    assert raised[0] == "failed" and raised[1].startswith("ZeroDivisionError: division by zero\nTraceback")
    assert crashed == ["failed", "Rank 0 was killed by SIGABRT."]


def test_two_nodes_go_on_together_after_one_has_run_out_of_memory_or_hung(tmp_path):
    first, second = by_hand(2)
    command = [*COMMAND, 1, "full", "hang", "none"]
    with Running(command, tmp_path, **second | {"LOCAL_RANK": 0}) as follower:
        leader, other = run(command, tmp_path, **first), follower.finish()
    assert (leader.returncode, other.returncode, other.stdout) == (0, 0, ""), leader.stderr + other.stderr
    full, hung, well = json.loads(leader.stdout)
    assert (full[0], hung[0], well) == ("out of memory", "timed out", ["ok", 1 + 2])
    wait_for_all_to_be_gone(tmp_path, 3 * 2 + 1)


def test_the_command_measures_checks_and_writes_nothing(tmp_path):
    recordio_set(tmp_path / "faces")
    given = "train.precision=float32", "train.compile=false", "train.channels_last=true"
    words = "smoke", "data.train=faces", "data.loader=torch", "data.threads=1", *given
    done = run(["svface", "tune", *words, "--json"], tmp_path)
    result = json.loads(done.stdout)
    assert (
        result["overrides"] == [] and result["samples_per_second"] == result["untuned_samples_per_second"] > 0
    )
    (untuned,) = result["trials"]
    assert untuned["verdict"] == "untuned" and untuned["gradient_gap"] < 0.001
    queued = run(["svface", "submit", "--nodes", 2, "--dry-run", "--", "tune", *words], tmp_path)
    assert " tune smoke data.train=faces " in queued.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["faces"]
