"""What commands keep in the cache belongs to their inputs, and goes when it is no longer needed."""

import shutil
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from support.datasets import people_folder
from support.models import pooling_model
from svface import Stopped
from svface.pipelines.detect.choice import DetectorChoice
from svface.pipelines.detect.files import SHIPPED, detector_stamp
from svface.pipelines.detect.opening import open_detector
from svface.pipelines.inference import passes
from svface.pipelines.inference.find import find_faces
from svface.pipelines.inference.gallery.enroll import enroll, take_out
from svface.pipelines.inference.gallery.identify import identify
from svface.pipelines.inference.opening import detector_key, embedding_key, open_embedder
from svface.pipelines.inference.options import ModelChoice
from svface.pipelines.runtime.blocks import cached, one_by_one
from svface.pipelines.runtime.job import Job


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_a_model_that_was_replaced_after_it_was_opened_gets_no_cache(tmp_path):
    pooling_model(file := tmp_path / "m.onnx")
    embedder = open_embedder(file, "cpu")
    assert passes.lasting_cache(embedding_key(embedder, True))
    pooling_model(other := tmp_path / "other.onnx", side=112)
    other.replace(file)
    assert passes.lasting_cache(embedding_key(embedder, True)) is None


def test_the_landmark_cnns_weights_are_in_the_key(tmp_path):
    choice, keys = DetectorChoice(landmark_cnn=tmp_path / "cnn"), []
    for weights in b"a", b"b", b"a":
        (tmp_path / "cnn").write_bytes(weights)
        opened = replace(open_detector(device="cpu"), stamp=detector_stamp(choice))
        keys.append(detector_key(choice, opened))
    assert keys[0] == keys[2] != keys[1]


def test_a_detector_that_was_replaced_after_it_was_opened_gets_no_cache(tmp_path):
    choice = DetectorChoice(shutil.copy(SHIPPED, tmp_path))
    opened = open_detector(choice, "cpu")
    assert detector_key(choice, opened)
    (tmp_path / SHIPPED.name).write_bytes(b"another")
    assert detector_key(choice, opened) is None


def test_drawing_that_stops_in_its_first_block_leaves_no_thread_and_resumes(tmp_path):
    people_folder(photos := tmp_path / "photos", 2, 2)
    drawn, choice = tmp_path / "drawn", DetectorChoice(side=64)
    with pytest.raises(Stopped) as stop:
        list(find_faces(photos, choice, drawn, job=Job(should_stop=drawn.exists)))
    assert stop.traceback and not any("svface-work" in thread.name for thread in threading.enumerate())
    assert len(list(find_faces(photos, choice, drawn))) == len(list(drawn.glob("*/*.jpg"))) == 4


@pytest.mark.parametrize("ending", ["removal", "success"])
def test_names_of_an_earlier_attempt_leave_the_cache(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(passes, "LONG_WORK", 1)
    pooling_model(tmp_path / "m.onnx")
    people_folder(photos := tmp_path / "photos", 3, 2)
    model, gallery = ModelChoice(tmp_path / "m.onnx", detector=None), tmp_path / "gallery"
    enroll(model, photos, gallery, Job())
    with closing(identify(model, gallery, photos, Job(), cosine=0.9)) as reports:
        next(reports)
    assert list(tmp_path.glob("cache/**/*.npy"))
    if ending == "removal":
        take_out(gallery, ["person_000"], [])
    else:
        list(identify(model, gallery, photos, Job(), cosine=0.8))
    assert not list(tmp_path.glob("cache/**/*.npy"))


def test_a_block_that_is_removed_during_a_pass_is_computed_again(tmp_path):
    work = cached(one_by_one(np.arange), tmp_path / "blocks", str)
    list(work([1, 2], lambda _: None))
    next(again := work([1, 2], lambda _: None))
    shutil.rmtree(tmp_path / "blocks")
    assert [rows.tolist() for rows in again] == [[0, 1]]
