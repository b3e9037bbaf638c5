import os
import platform
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from support.processes import run
from svface.pipelines.runtime.hardware.machine import set_kernel_caches


@pytest.fixture
def caches(monkeypatch, tmp_path):
    def on(host, **variables):
        monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path), **variables})
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        set_kernel_caches()
        return os.environ["TRITON_CACHE_DIR"], os.environ["TORCHINDUCTOR_CACHE_DIR"]

    return on


def test_each_node_has_kernel_caches_that_the_next_job_finds_again(caches):
    first = caches("gpu1", TMPDIR="/tmp/job1")
    assert first == caches("gpu1", TORCHINDUCTOR_CACHE_DIR="/tmp/job2/torchinductor_anna")
    assert len({*first, *caches("gpu2")}) == 4
    assert caches("gpu1", TRITON_CACHE_DIR="/a", TORCHINDUCTOR_CACHE_DIR="/b") == ("/a", "/b")


def test_without_a_cache_to_write_to_they_are_temporary(caches, tmp_path):
    (tmp_path / "svface").touch()
    assert all(Path(folder).parents[1] == Path(tempfile.gettempdir()) for folder in caches("gpu1"))


KEEP_AND_RETURN = """
import psutil
from svface.pipelines.runtime.hardware.machine import keep_freed_memory
for keep in True, False:
    keep_freed_memory(keep)
    len(b"x" * (200 << 20))
    print(psutil.Process().memory_info().rss >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is a setting of glibc")
def test_freed_pages_stay_with_the_process_only_while_asked(tmp_path):
    kept, returned = map(int, run([sys.executable, "-c", KEEP_AND_RETURN], tmp_path).stdout.split())
    assert kept > 200 and returned < 100
