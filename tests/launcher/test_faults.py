"""A run outlives its log, its terminal and its launcher."""

import os
import signal
import sys
import time

import pytest

from support.light_job import COMMAND
from support.processes import TESTS, Running, is_gone, rank_pids, run, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and prlimit")

SPEAKER = """
import logging, sys
from svface.launcher.cli.output import Printout, stdout_kept_clean
from svface.launcher.distributed.logs import start_logging
from svface.pipelines.runtime.progress import console
start_logging()
with stdout_kept_clean():
    for _ in range(300):
        logging.getLogger("svface").info("x" * 999)
        console.print("a bar")
        print("a library", flush=True)
Printout({}, "done", kept=sys.argv[1] == "kept").show(False)
"""


@pytest.mark.parametrize(
    ("redirection", "code"),
    [
        ("kept 2>&1 | head -c 1", 0),
        ("kept >/dev/full 2>&1", 0),
        ("kept 2>&-", 0),
        ("only 2>/dev/full", 0),
        ("only >/dev/full", 1),
    ],
)
def test_a_lost_log_is_no_failure_and_a_lost_result_is(tmp_path, redirection, code):
    line = f'"$0" -c "$1" {redirection}'
    done = run(["bash", "-o", "pipefail", "-c", line, sys.executable, SPEAKER], tmp_path)
    assert done.returncode == code
    assert ("The result cannot be written" in done.stderr) == bool(code)


def test_under_nohup_a_hang_up_stops_nothing_and_a_killed_launchers_ranks_save(tmp_path):
    with Running(["nohup", *COMMAND, "endless", 2], tmp_path, TMPDIR=tmp_path) as job:
        job.wait_until(lambda: len(rank_pids(tmp_path)) == 2)
        os.killpg(job.process.pid, signal.SIGHUP)
        time.sleep(1)
        assert not list(tmp_path.glob("saved-*"))
        job.process.kill()
        wait_until(lambda: all(map(is_gone, rank_pids(tmp_path))))
    assert len(list(tmp_path.glob("saved-*"))) == 2


def test_runs_end_bit_for_bit_alike_after_a_fault_of_each_kind(tmp_path):
    done = run(
        [sys.executable, TESTS.parent / "scripts/studies/fault", "--faults=11", "--steps=20"], tmp_path
    )
    assert done.returncode == 0 and done.stdout.startswith("11 faults in"), done.stderr
