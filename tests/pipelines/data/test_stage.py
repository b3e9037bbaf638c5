"""What the ranks and jobs of a node make once and share: a staged copy, and the index."""

import logging
import os
import resource
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from torch.multiprocessing import ProcessExitedException

from support.datasets import face_records, people_folder, recordio_set
from support.training import run_all
from svface.pipelines.data import auto_stage
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.formats import record_file
from svface.pipelines.data.loading.loader import batches
from svface.pipelines.data.photos.images import CorruptImage
from svface.pipelines.data.settings import DataSettings
from svface.pipelines.data.stage import stage, stage_automatically
from svface.pipelines.runtime.errors import InputError
from svface.pipelines.runtime.job import Job


@pytest.fixture(params=[recordio_set, people_folder])
def make(request):
    return request.param


@pytest.fixture
def heard(caplog, monkeypatch):
    monkeypatch.setattr("svface.pipelines.data.stage.log", logging.getLogger("heard"))
    return caplog


def staged(data, local, job=None):
    stage(dataset := open_dataset([data]), local, job or Job())
    return dataset


def images(dataset):
    return [(record.label, record.read()) for record in dataset.records(np.arange(len(dataset)))]


def copies(local):
    return sorted(local.glob("*/*/*"))


@pytest.mark.quick
def test_after_staging_the_set_itself_is_not_read(tmp_path, make):
    dataset = staged(make(tmp_path / "set"), tmp_path / "local")
    for path in (tmp_path / "set").rglob("*.*"):
        path.write_bytes(b"")
    assert images(dataset) == face_records()
    assert [path.stat().st_mode & 0o077 for path in (tmp_path / "local").iterdir()] == [0]


@pytest.mark.parametrize(
    ("data_on", "scratch_on", "room", "is_staged"),
    [
        ("nfs4", "xfs", 2, True),
        ("lustre", "ext4", 1.1, False),
        ("ext4", "xfs", 2, False),
        ("nfs4", "tmpfs", 2, False),
        ("nfs4", "gpfs", 2, False),
    ],
)
def test_auto_copies_from_a_network_to_a_disk_with_room_and_leaves_no_face_there(
    tmp_path, monkeypatch, data_on, scratch_on, room, is_staged
):
    dataset = open_dataset([data := recordio_set(tmp_path / "mount" / "set")])
    (scratch := tmp_path / "scratch").mkdir()
    types = {"/": "tmpfs", data.parent: data_on, scratch: scratch_on}
    mounts = [SimpleNamespace(mountpoint=str(folder), fstype=kind) for folder, kind in types.items()]
    monkeypatch.setattr(auto_stage.psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=room * dataset.sources[0].size))
    monkeypatch.setenv("SLURM_TMPDIR", str(scratch))
    stage_automatically(dataset, Job())
    assert dataset.sources[0].is_staged == is_staged
    assert not any(path.stat().st_size for path in scratch.rglob("*") if path.is_file())
    if is_staged:
        (data / "train.rec").write_bytes(b"")
    assert images(dataset) == face_records()


@pytest.mark.parametrize(
    ("seconds_left", "stopping", "pieces", "is_staged"),
    [(10**6, False, None, True), (10**6, True, 1, False), (1000, False, 1, False), (None, False, 1, False)],
)
def test_auto_gives_up_a_copy_at_a_stop_or_when_it_would_take_much_of_the_job(
    tmp_path, monkeypatch, seconds_left, stopping, pieces, is_staged
):
    dataset, read = open_dataset([people_folder(tmp_path / "set")]), []
    contents = dataset.sources[0].contents
    monkeypatch.setattr(
        dataset.sources[0], "contents", lambda *how: (read.append(x) or x for x in contents(*how))
    )
    monkeypatch.setattr(auto_stage, "time", SimpleNamespace(time=lambda: 0, monotonic=lambda: 60 * len(read)))
    monkeypatch.setattr("svface.pipelines.data.stage.scratch_for", lambda _: tmp_path / "scratch")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(seconds_left or ""))
    stage_automatically(dataset, Job(should_stop=lambda: stopping))
    assert dataset.sources[0].is_staged == is_staged and len(read) == (pieces or len(dataset) + 1)
    assert not copies(tmp_path / "scratch") and images(dataset) == face_records()


def test_a_file_that_could_not_be_copied_is_named_with_its_cause(tmp_path):
    (people_folder(tmp_path / "set") / "person_000" / "00.jpg").symlink_to("nowhere")
    first, missing, second = staged(tmp_path / "set", tmp_path / "local").records(np.arange(3))
    assert [first.read(), second.read()] == [file for _, file in face_records()[:2]]
    with pytest.raises(CorruptImage, match="No such file"):
        missing.read()


def test_jobs_share_one_copy_and_a_changed_set_replaces_it(tmp_path, make, heard):
    heard.set_level(logging.INFO)
    data, local = make(tmp_path / "set"), tmp_path / "local"
    with ThreadPoolExecutor(4) as pool:
        running = list(pool.map(staged, [data] * 4, [local] * 4))
    assert heard.text.count("Copying") == 1

    shutil.rmtree(data)
    assert images(staged(make(data, people=5), local)) == face_records(people=5)
    assert len(copies(local)) == 1
    assert all(images(dataset) == face_records() for dataset in running)


def test_a_set_that_changes_during_the_copy_leaves_none(tmp_path, make):
    dataset = open_dataset([make(tmp_path / "set")])
    make(tmp_path / "set", people=5)
    with pytest.raises(InputError, match="changed while it was being copied"):
        stage(dataset, tmp_path / "local", Job())
    assert not copies(tmp_path / "local")


@dataclass
class Staging:
    data: Path
    local: Path
    file_bytes: int = resource.RLIM_INFINITY
    """On the last rank's disk, which is its own if it has a limit."""
    is_killed: bool = False

    def __call__(self, job):
        dataset, local = open_dataset([self.data]), self.local
        if job.rank == job.world_size - 1 and self.file_bytes != resource.RLIM_INFINITY:
            local = self.local / "node2"
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.file_bytes, resource.RLIM_INFINITY))
        if self.is_killed:
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        stage(dataset, local, job)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        return images(dataset)


def test_ranks_get_past_a_killed_copy_and_a_full_disk(tmp_path):
    data, local = recordio_set(tmp_path / "set"), tmp_path / "local"
    with pytest.raises(ProcessExitedException, match="SIGKILL"):
        run_all(1, Staging(data, local, is_killed=True))
    assert [path.suffix for path in copies(local)] == [".partial"]

    valid, full = run_all(3, Staging(data, local), Staging(data, tmp_path / "full", file_bytes=1000))
    assert valid.results == full.results == [face_records()] * 3
    assert [path.read_bytes() for path in copies(local)] == [(data / "train.rec").read_bytes()]
    assert "on rank 2 (File too large), so 1 of 3 ranks read the set where it is" in full.log
    assert not copies(tmp_path / "full" / "node2")


def test_a_copy_that_cannot_fit_is_not_begun(tmp_path, heard):
    (source,) = (dataset := open_dataset([recordio_set(tmp_path / "set")])).sources
    source.size = 1 << 60
    stage(dataset, tmp_path / "local", Job())
    assert f"it needs {1 << 60:,} bytes" in heard.text and images(dataset) == face_records()


@dataclass
class Opening:
    data: Path

    def __call__(self, job):
        built, build = [], record_file.index_recordio
        record_file.index_recordio = lambda path: built.append(time.sleep(0.5)) or build(path)
        job.gather(None)
        return images(open_dataset([self.data])), len(built)


def test_one_rank_builds_the_index_while_the_others_wait(tmp_path):
    found, builds = zip(*run_all(3, Opening(recordio_set(tmp_path)))[0].results, strict=True)
    assert sum(builds) == 1 and found == (face_records(),) * 3


@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_a_truncated_copy_is_made_again(tmp_path, make, heard, kept):
    earlier = staged(data := make(tmp_path / "set"), local := tmp_path / "local")
    (copy,) = copies(local)
    whole = copy.read_bytes()
    os.truncate(copy, int(kept * len(whole)))
    assert images(earlier) == face_records()  # a running job turns to the set itself
    assert images(staged(data, local)) == face_records()
    assert copy.read_bytes() == whole and f"{copy} is truncated" in heard.text


def test_damage_to_a_copy_replaces_no_sample(tmp_path, make):
    dataset = staged(make(tmp_path / "set"), tmp_path / "local")
    with copies(tmp_path / "local")[0].open("r+b") as copy:
        copy.write(bytes(3000))
    settings = DataSettings(train=dataset.paths, loader="torch")
    with closing(
        batches(dataset, settings, Job(), side=32, mean=0, std=1, seed=0, batch=12, start=0)
    ) as stream:
        batch = next(stream)
    assert not batch.broken and batch.labels.bincount().tolist() == [3] * 4
