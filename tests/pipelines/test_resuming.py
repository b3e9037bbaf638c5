"""Every command that embeds or detects gives the same on several ranks, after a stop and in an outage."""

import itertools
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

from support.datasets import people_folder
from support.models import pooling_model
from support.training import run_all
from svface import Stopped
from svface.pipelines.data.photos import image_set
from svface.pipelines.evaluate.benchmarks import protocols
from svface.pipelines.evaluate.benchmarks.options import Evaluation, Verifying
from svface.pipelines.evaluate.benchmarks.verify import verify
from svface.pipelines.inference import passes
from svface.pipelines.inference.embed import embed
from svface.pipelines.inference.find import find_faces
from svface.pipelines.inference.gallery.enroll import enroll
from svface.pipelines.inference.gallery.identify import identify
from svface.pipelines.inference.gallery.store import read_gallery
from svface.pipelines.inference.options import ModelChoice
from svface.pipelines.runtime.hardware.machine import cache_folder
from svface.pipelines.runtime.job import Job

PEOPLE, SHOTS = 100, 3


def model(folder):
    return ModelChoice(folder / "m.onnx", detector=None)


def embedded(folder, out, job):
    embed(model(folder), folder / "people", out / "rows.npz", job=job)
    return np.load(out / "rows.npz")["embeddings"].round(4).tolist()


def enrolled(folder, out, job):
    enroll(model(folder), folder / "people", out / "gallery", job)
    gallery = read_gallery(out / "gallery")
    return gallery.people.tolist(), gallery.digests.tobytes(), gallery.embeddings.round(4).tolist()


def identified(folder, out, job):
    reports = identify(model(folder), folder / "gallery", folder / "people", job, cosine=0.9)
    return [(report["path"], report["faces"][0]["person"]) for report in reports]


def detected(folder, out, job):
    reports = list(find_faces(folder / "people", draw=out / "drawn", job=job))
    return reports, len(list(out.glob("drawn/*/*.jpg")))


def verified(folder, out, job):
    asked = Verifying(folder / "people", detector=None)
    return round(verify(Evaluation(folder / "m.onnx", cache=False), job, asked).figures["threshold"], 4)


def paired(folder, out, job):
    return protocols.pairs(
        Evaluation(folder / "m.onnx", cache=False), job, folder / "people/pairs.txt"
    ).figures["auc"]


COMMANDS = [embedded, enrolled, identified, detected, verified]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resuming")
    pooling_model(folder / "m.onnx")
    people_folder(folder / "people", PEOPLE, SHOTS)
    rows = (f"person_{a:03}/0.jpg person_{a + a % 2:03}/1.jpg {1 - a % 2}\n" for a in range(PEOPLE - 1))
    (folder / "people/pairs.txt").write_text("".join(rows))
    enroll(model(folder), folder / "people", folder / "gallery", Job())
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    return {command: command(folder, folder / command.__name__, Job()) for command in [*COMMANDS, paired]}


@pytest.fixture
def reads(monkeypatch):
    """The files that have been read."""
    files, read = [], image_set.read_image_file
    monkeypatch.setattr(
        image_set, "read_image_file", lambda file, **options: files.append(file) or read(file, **options)
    )
    return files


def test_two_ranks_give_what_one_does(folder, expected, tmp_path):
    outcomes = run_all(2, *(partial(command, folder, tmp_path / command.__name__) for command in COMMANDS))
    assert [outcome.results for outcome in outcomes] == [[expected[command]] * 2 for command in COMMANDS]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_stopped_command_resumes_and_leaves_nothing_in_the_cache(
    folder, expected, tmp_path, monkeypatch, reads, caplog, command
):
    caplog.set_level("INFO", "svface")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(passes, "LONG_WORK", 1)
    monkeypatch.setattr("svface.pipelines.inference.embed.require_readable", lambda *_: None)

    def blocks():
        return list(cache_folder().rglob("*.npy"))

    with pytest.raises(Stopped):
        command(folder, tmp_path, Job(should_stop=lambda: bool(blocks())))
    reads.clear()
    assert "Reusing" not in caplog.text
    assert command(folder, tmp_path, Job()) == expected[command] and "Reusing" in caplog.text
    digested = PEOPLE * SHOTS * (command is embedded)  # to tell which images have changed
    assert len(reads) == digested + PEOPLE * SHOTS - passes.USUAL_BATCH and not blocks()


@pytest.mark.parametrize("command", [*COMMANDS, paired])
def test_an_outage_costs_no_image(folder, expected, tmp_path, monkeypatch, command):
    people, away, read, calls = (
        folder / "people",
        folder / "away",
        image_set.read_image_file,
        itertools.count(),
    )

    def unmounting(file, **options):
        if next(calls) == 50:
            people.rename(away)
        return read(file, **options)

    def mount_while_it_waits():
        if job.pulse.beats:
            with suppress(FileNotFoundError):  # another thread was quicker
                away.rename(people)
        return False

    job = Job(should_stop=mount_while_it_waits)
    monkeypatch.setattr(image_set, "read_image_file", unmounting)
    assert command(folder, tmp_path, job) == expected[command] and job.pulse.beats


def test_the_log_of_a_requeued_job_has_each_photo_once(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("SVFACE_JOB_NOTES", str(tmp_path))
    monkeypatch.setattr(passes, "LONG_WORK", 1)
    log = []

    def start(job):
        for report in identify(model(folder), folder / "gallery", folder / "people", job, cosine=0.9):
            log.append(report["path"])

    with pytest.raises(Stopped):
        start(Job(should_stop=(tmp_path / "progress").exists))
    start(Job())
    assert len(log) == len(set(log)) == PEOPLE * SHOTS
