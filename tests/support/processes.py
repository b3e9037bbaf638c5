"""Starts commands as a user would, and makes sure that none outlives its test."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
TESTS = Path(__file__).parents[1]
PATIENCE = 240  # seconds; only a failing test waits that long


def environment(**variables):
    """Ours, without what a launcher or a cluster around the tests has set."""
    foreign = ("SLURM_", "SBATCH_", "PMI", "OMP", "MASTER_", "RANK", "LOCAL_", "WORLD_SIZE", "SVFACE_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    inherited = filter(None, [os.environ.get("PYTHONPATH")])  # it may say which svface is under test
    own = {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        # The root comes first, or tests/partial_fc would pass for the package.
        "PYTHONPATH": os.pathsep.join(map(str, [TESTS.parent, TESTS, *inherited])),
        "CUDA_VISIBLE_DEVICES": "",
    }
    return kept | own | {name: str(value) for name, value in variables.items()}


class Running:
    """A command in a process group of its own, as under a terminal."""

    def __init__(self, command, folder, **variables):
        self._files = [tempfile.TemporaryFile("a+", errors="replace") for _ in range(2)]  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)), cwd=folder, env=environment(**variables), stdin=subprocess.DEVNULL,
            stdout=self._files[0], stderr=self._files[1], start_new_session=True,
        )  # fmt: skip

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for process in [*self.descendants(), self.process]:
                with suppress(psutil.Error):
                    process.kill()
            self.process.wait()
        for file in self._files:
            file.close()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def wait_until(self, condition):
        wait_until(lambda: self.process.poll() is not None or condition())
        assert condition(), self.finish().stderr

    def finish(self):
        self.process.wait(PATIENCE)
        for file in self._files:
            file.seek(0)
        texts = [file.read() for file in self._files]
        return subprocess.CompletedProcess(self.process.args, self.process.returncode, *texts)


def run(command, folder, **variables):
    with Running(command, folder, **variables) as running:
        return running.finish()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def rank_pids(folder):
    """Of the light job's ranks that are stepping."""
    return [int(path.read_text()) for path in sorted(folder.glob("pid-*"))]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    """Each pytest worker has a range of its own, below the ports that the kernel hands out."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    first = 10_000 + worker % 16 * 500
    for slot in range(os.getpid(), os.getpid() + 50):  # a port stays taken for a minute after its use
        port = first + slot % 50 * 10
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no free port")
