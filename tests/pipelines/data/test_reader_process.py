import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

import psutil
import pytest
import torch

from support.datasets import people_folder, recordio_set
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.loading import reader_process
from svface.pipelines.data.loading.loader import batches
from svface.pipelines.data.settings import DataSettings, has_dali
from svface.pipelines.data.stage import stage
from svface.pipelines.diagnostics.bench.slow_storage import with_latency
from svface.pipelines.runtime.errors import Outage, SvfaceError
from svface.pipelines.runtime.job import Job

HOLDS_A_READER = """
import os, sys
from pathlib import Path
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.loading.reader import BatchPlan
from svface.pipelines.data.loading.reader_process import ReaderProcess
(reader := ReaderProcess(BatchPlan(open_dataset([Path(sys.argv[1])]), None, 0, 0, 1, 1, 1))).start()
if os.fork():
    print(flush=True)
input()
"""


def stream_of(dataset, loader="torch", **settings):
    settings = DataSettings(train=dataset.paths, loader=loader, **settings)
    job = Job(device=torch.device("cpu"))
    return closing(batches(dataset, settings, job, side=32, mean=0, std=1, seed=0, batch=256, start=0))


def take(stream, count):
    return list(itertools.islice(stream, count))


def readers(parent=None):
    return [
        child for child in psutil.Process(parent).children() if reader_process.__name__ in child.cmdline()
    ]


@pytest.mark.parametrize("loader", ["dali", "torch"] if has_dali() else ["torch"])
def test_the_training_process_runs_no_python_for_each_sample(tmp_path, loader):
    calls = itertools.count()
    threading.setprofile(lambda *_: next(calls))
    try:
        with stream_of(open_dataset([people_folder(tmp_path)]), loader) as stream:
            take(stream, 4)
            before = next(calls)
            take(stream, 20)
            assert 0 < (next(calls) - before) / 20 < 4 * 256  # a call and a return are one each
    finally:
        threading.setprofile(None)


def test_it_ignores_stop_signals_and_ends_on_closing(tmp_path):
    threads = threading.active_count()
    dataset = with_latency(open_dataset([recordio_set(tmp_path)]))
    descriptors = psutil.Process().num_fds()
    with stream_of(dataset) as stream:
        next(stream)
        (reader,) = readers()  # it is still starting
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP:
            reader.send_signal(number)
        assert len(take(stream, 5)) == 5
        assert reader.num_threads() > 16 and "libtorch" not in str(reader.memory_maps())
    assert not reader.is_running()
    assert threading.active_count() <= threads and psutil.Process().num_fds() <= descriptors


def test_its_death_is_explained(tmp_path):
    with stream_of(open_dataset([recordio_set(tmp_path)])) as stream:
        take(stream, 2)
        readers()[0].kill()
        with pytest.raises(SvfaceError, match="ended with status -9"):
            take(stream, 5)


def test_it_ends_with_a_killed_rank_even_if_a_fork_holds_its_socket(tmp_path):
    command = [sys.executable, "-P", "-c", HOLDS_A_READER, recordio_set(tmp_path)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as rank:
        rank.stdout.readline()
        (reader,) = readers(rank.pid)
        rank.kill()
        deadline = time.monotonic() + 60
        with pytest.raises(psutil.NoSuchProcess):
            while reader.cmdline() or reader.is_running():  # a zombie's raises too
                assert time.monotonic() < deadline
                time.sleep(0.05)


def test_a_read_that_hangs_is_an_outage(tmp_path, monkeypatch):
    dataset = open_dataset([people_folder(tmp_path)])
    with stream_of(dataset, outage_seconds=0.5) as stream:
        take(stream, 2)
        os.mkfifo(tmp_path / "pipe")
        (tmp_path / "pipe").replace(tmp_path / "person_000/0.jpg")
        monkeypatch.setattr(reader_process, "SILENT_SECONDS", 0.5)
        with pytest.raises(Outage, match="has not answered"):
            take(stream, 50)
    assert not readers()


@pytest.mark.parametrize("make", [recordio_set, people_folder])
def test_it_reads_a_staged_copy_that_has_lost_its_name(tmp_path, make):
    dataset = open_dataset([make(tmp_path / "set")])
    stage(dataset, tmp_path / "local", Job())
    for path in *(tmp_path / "set").rglob("*.*"), *(tmp_path / "local").glob("*/*/*"):
        path.write_bytes(b"") if path.suffix else path.unlink()
    with stream_of(dataset, outage_seconds=0) as stream:
        assert not any(batch.broken for batch in take(stream, 3))
