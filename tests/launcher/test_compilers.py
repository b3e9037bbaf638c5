"""Every stop signal survives every compiler that svface calls, and every compiler survives the signals."""

import json
import shutil
import sys

import pytest

from support.datasets import recordio_set
from support.processes import run

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """From one new process with empty caches, since only Triton's first compilation takes the signals."""
    folder = tmp_path_factory.mktemp("compilers")
    command = [sys.executable, "-m", "support.signalled_compilers", recordio_set(folder / "faces", side=16)]
    done = run(
        command, folder, TRITON_CACHE_DIR=folder / "triton", TORCHINDUCTOR_CACHE_DIR=folder / "inductor"
    )
    assert done.returncode == 0, done.stderr
    assert "may swallow" not in done.stderr and "could not build" not in done.stderr, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("compiler", "program", "mode"),
    [("triton", "ptxas", "eager"), ("inductor", "g++", "compiled"), ("cpp", "c++", "eager")],
)
def test_a_signalled_compiler_finishes_and_the_rank_still_hears_every_signal(steps, compiler, program, mode):
    heard = ["SIGUSR1", "SIGTERM", "SIGINT", "SIGHUP"]
    assert steps[compiler] == {"mode": mode, "programs": [program], "heard": heard}
