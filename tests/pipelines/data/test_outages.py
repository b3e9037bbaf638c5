"""Storage that goes away is waited for. Nothing is replaced, counted or stored because of it."""

import errno
import itertools
import os
import shutil
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from support.datasets import face_records, people_folder, recordio_set
from svface.pipelines.data.dataset import Dataset, open_dataset
from svface.pipelines.data.formats import folder, interface, rec_index
from svface.pipelines.data.loading.loader import batches
from svface.pipelines.data.photos import images
from svface.pipelines.data.photos.reading import Reading
from svface.pipelines.data.settings import DataSettings, has_dali
from svface.pipelines.data.stage import stage
from svface.pipelines.prepare.inspect import inspect_data
from svface.pipelines.runtime import outages
from svface.pipelines.runtime.errors import Outage
from svface.pipelines.runtime.job import Job
from svface.pipelines.runtime.outages import Patience, StorageUnavailable

IMPATIENT = Reading(patience=Patience(0))


def aligned_set(path):
    return shutil.copytree(Path(__file__).parents[1] / "prepare/align/format_1", path)


@contextmanager
def away(*paths):
    for path in paths:
        path.rename(path.with_name(f".{path.name}"))
    yield
    for path in paths:
        path.with_name(f".{path.name}").rename(path)


@contextmanager
def emptied(path):
    data = path.read_bytes()
    path.write_bytes(b"")
    yield
    path.write_bytes(data)


OUTAGES = {
    "folder": (people_folder, away),
    "half a folder": (people_folder, lambda data: away(data / "person_000", data / "person_002")),
    "aligned set": (aligned_set, away),
    "aligned part": (aligned_set, lambda data: emptied(data / "parts" / "000000.rec")),
    "RecordIO": (recordio_set, lambda data: emptied(data / "train.rec")),
}


def stream_of(dataset, loader="torch", job=None, **settings):
    settings = DataSettings(train=dataset.paths, loader=loader, **settings)
    job = job or Job(device=torch.device("cpu"))
    return closing(batches(dataset, settings, job, side=32, mean=0, std=1, seed=0, batch=256, start=0))


def contents(dataset):
    return [(record.label, record.read()) for record in dataset.records(np.arange(len(dataset)))]


@pytest.mark.parametrize("kind", [kind for kind in OUTAGES if kind != "aligned set"])  # its parts stay open
def test_a_short_outage_changes_no_sample(tmp_path, kind, caplog):
    make, outage = OUTAGES[kind]
    dataset = open_dataset([data := make(tmp_path / "set")])
    loader = "dali" if has_dali() and kind == "half a folder" else "torch"
    with stream_of(dataset, loader) as stream:
        expected = list(itertools.islice(stream, 9))

    ongoing = outage(data)

    def end_it_at_the_second_wait():
        if job.pulse.beats == 1:
            ongoing.__exit__(None, None, None)
        return False

    job = Job(device=torch.device("cpu"), should_stop=end_it_at_the_second_wait)
    with stream_of(dataset, loader, job) as stream:
        found = list(itertools.islice(stream, 2))
        ongoing.__enter__()
        found += itertools.islice(stream, 7)
    assert job.pulse.beats >= 2 and "Waiting up to 120 s" in caplog.text
    for one, other in zip(found, expected, strict=True):
        assert (
            torch.equal(one.images, other.images) and torch.equal(one.labels, other.labels) and not one.broken
        )


@pytest.mark.parametrize("kind", OUTAGES)
@pytest.mark.parametrize(("seconds", "stops"), [(0.3, False), (1e9, True)])
def test_the_wait_ends_in_time_or_at_a_stop(tmp_path, kind, seconds, stops):
    make, outage = OUTAGES[kind]
    dataset = open_dataset([data := make(tmp_path / "set")])
    job = Job(device=torch.device("cpu"), should_stop=lambda: stops)
    stream = stream_of(dataset, job=job, outage_seconds=seconds)
    with outage(data), stream as waiting, pytest.raises(Outage, match=f"{data}.*run the same command again"):
        next(waiting)


def test_a_stale_handle_is_opened_again(tmp_path, monkeypatch):
    dataset, pread = open_dataset([recordio_set(tmp_path / "set")]), os.pread
    old = (tmp_path / "set/train.rec").stat().st_ino
    shutil.copytree((tmp_path / "set").rename(tmp_path / "old"), tmp_path / "set")

    def stale(descriptor, *place):
        if os.fstat(descriptor).st_ino == old:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return pread(descriptor, *place)

    monkeypatch.setattr(os, "pread", stale)
    with pytest.raises(StorageUnavailable, match="Stale"):
        contents(dataset)
    assert contents(dataset) == face_records()


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOENT])
@pytest.mark.parametrize("make", [recordio_set, people_folder, aligned_set])
def test_an_index_never_stores_failed_reads(tmp_path, monkeypatch, make, code):
    data, expected = make(tmp_path / "set"), open_dataset([make(tmp_path / "twin")]).fingerprint

    def failing(*_, **__):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch, pytest.raises(Outage):
        patch.setattr(rec_index, "_read", failing)
        patch.setattr(images, "open", failing, raising=False)
        Dataset([data], (), IMPATIENT)
    assert open_dataset([data]).fingerprint == expected


@pytest.mark.parametrize(
    ("module", "make", "part"),
    [(interface, recordio_set, "train.idx"), (folder, people_folder, "person_001")],
)
def test_an_index_never_stores_what_left_after_the_listing(tmp_path, monkeypatch, module, make, part):
    data, cached_index = make(tmp_path / "set"), module.cached_index

    def during_an_outage(*arguments):
        monkeypatch.undo()
        (data / part).rename(tmp_path / "away")
        try:
            return cached_index(*arguments)
        finally:
            (tmp_path / "away").rename(data / part)

    monkeypatch.setattr(module, "cached_index", during_an_outage)
    with pytest.raises(Outage, match=r"while it was being indexed|person_001.*cannot be read now"):
        Dataset([data], (), IMPATIENT)
    assert contents(open_dataset([data])) == face_records()


@pytest.mark.parametrize("pattern", ["*", "*/*"])
def test_links_into_a_lost_volume_are_an_outage_from_the_start(tmp_path, pattern):
    data, volume = people_folder(tmp_path / "set"), tmp_path / "volume"
    volume.mkdir()
    for number, path in enumerate(sorted(data.glob(pattern))[::2]):
        path.symlink_to(path.rename(volume / str(number)))
    with away(volume):
        assert "links lead into folders that are missing" in inspect_data(data).problems[0]
        with pytest.raises(Outage, match=f"such as {volume}"):
            Dataset([data], (), IMPATIENT)
    assert contents(open_dataset([data])) == face_records()


@pytest.mark.parametrize("kind", OUTAGES)
def test_no_copy_is_staged_with_holes(tmp_path, kind):
    make, outage = OUTAGES[kind]
    dataset = open_dataset([data := make(tmp_path / "set")])
    with outage(data), pytest.raises(Outage):
        stage(dataset, tmp_path / "local", Job(), 0)
    assert not list((tmp_path / "local").glob("*/*/*"))


def test_a_refusal_to_one_file_is_no_outage(tmp_path):
    (tmp_path / "there").touch()
    denied = OSError(errno.EACCES, "Permission denied")
    outages.raise_if_outage(tmp_path / "there", denied, was_there=True)
    with pytest.raises(StorageUnavailable):
        outages.raise_if_outage(tmp_path / "behind/a locked folder", denied, was_there=True)
