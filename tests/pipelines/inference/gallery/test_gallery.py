import json
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from support.datasets import encode, people_folder, picture
from support.light_install import light_svface
from support.models import pooling_model
from support.photos import scene
from support.processes import run
from svface import Gallery, InputError, NoFace, NoThreshold, Recognizer, open_embedder
from svface.pipelines.inference.gallery.changes import Entry, save, with_faces
from svface.pipelines.inference.gallery.store import Contents, Writer
from svface.pipelines.inference.gallery.threshold import search_threshold
from svface.pipelines.inference.space import spaces_of
from svface.pipelines.models.files.metadata import describe
from svface.pipelines.models.files.thresholds import MeasuredOn, Threshold, Thresholds, store_thresholds
from svface.pipelines.models.settings import ModelSettings

WALL = np.full((160, 160, 3), 128, np.uint8)
PLAIN = "--aligned", "--no-flip"


@pytest.fixture
def embed(tmp_path):
    return pooling_model(tmp_path / "m.onnx")


@pytest.fixture
def gallery(tmp_path, embed):
    return Gallery(tmp_path / "g", Recognizer(tmp_path / "m.onnx", aligned=True, flip=False))


@pytest.mark.quick
def test_people_are_added_replaced_and_removed_for_good(svface, embed, tmp_path):
    def enrolled(*words):
        done = svface("enroll", *words, "--json").json
        return done["people"], done["faces"]

    people_folder(tmp_path / "people", people=3, shots=2)
    assert enrolled("m.onnx", "people", "g", *PLAIN) == (3, 6) == enrolled("m.onnx", "people", "g", *PLAIN)
    (tmp_path / "new/person_001").mkdir(parents=True)
    (tmp_path / "new/person_001/0.png").write_bytes(encode(picture(9), "PNG"))
    (tmp_path / "new/person_002").mkdir()
    (tmp_path / "new/person_002/0.png").write_text("<html>")
    with pytest.raises(InputError, match=r"does not match the other faces of 'person_001'.*--replace"):
        enrolled("m.onnx", "new", "g", *PLAIN)
    assert enrolled("m.onnx", "new", "g", "--replace", *PLAIN) == (3, 5)  # person_002 keeps what was there
    stored = load_file(tmp_path / "g/gallery.safetensors")
    np.testing.assert_allclose(stored["embeddings"][-1], embed([picture(9)])[0], atol=1e-5)

    with pytest.raises(InputError, match=r"nobody was removed\. Did you mean 'person_00"):
        svface("enroll", "g", "--remove", "person_001", "--remove", "persn_002")
    assert enrolled("g", "--remove", "person_001") == (2, 4)
    left = b"".join(path.read_bytes() for path in (tmp_path / "g").iterdir())
    assert b"person_001" not in left and stored["embeddings"][-1].tobytes() not in left
    assert stored["embeddings"][0].tobytes() in left
    found = svface("identify", "m.onnx", "g", "people", *PLAIN, "--threshold", 0.9, "--json").lines
    assert [line["faces"][0]["person"] for line in found[::2]] == ["person_000", None, "person_002"]
    assert enrolled("g", "--remove", "person_000", "--remove", "person_002") == (0, 0)
    with pytest.raises(InputError, match="has nobody in it"):
        svface("identify", "m.onnx", "g", "people", *PLAIN)


def test_its_own_impostor_scores_hold_strangers_to_the_rate_at_any_size(svface, gallery, embed, tmp_path):
    strangers, thresholds = embed([picture(5000 + person) for person in range(3000)]), []
    for people in 60, 600:
        svface("enroll", "m.onnx", people_folder(tmp_path / str(people), people, shots=1), "g", *PLAIN)
        thresholds.append(gallery.threshold(0.1))
        rows, names = gallery.embeddings()
        assert len(names) == people and 0.04 < np.mean((strangers @ rows.T).max(1) > thresholds[-1]) < 0.17
    assert thresholds[0] < thresholds[1]
    assert gallery.identify(picture(7, shot=1))[0].person == "person_007"
    with pytest.raises(NoThreshold, match="enroll 1,999 faces"):
        gallery.threshold(1e-3)


def strangers(count, seed):
    rows = np.random.default_rng(seed).normal(size=(count, 128)).astype(np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def saved(folder, rows, digests=range(1000)):
    entries = [Entry(f"p{at}", digests[at].to_bytes(16, "little"), row) for at, row in enumerate(rows)]
    return save(folder, with_faces(Contents.empty(rows.shape[1]), entries, Writer(rows[:1])))


@pytest.mark.parametrize("people", [20, 30, 40])
def test_small_galleries_keep_to_the_rate_on_average(tmp_path, people):
    rates = []
    for seed in range(100):
        rows, others = np.split(strangers(people + 300, seed), [people])
        cosine = search_threshold(SimpleNamespace(thresholds=None), saved(tmp_path, rows), 0.1).cosine
        rates.append(np.mean((others @ rows.T).max(1) > cosine))
    assert 0.05 < np.mean(rates) < 0.11


def test_one_person_under_two_names_is_named(tmp_path, caplog):
    rows, pipeline = strangers(50, 0), SimpleNamespace(thresholds=None)
    assert "too high" not in search_threshold(pipeline, saved(tmp_path, rows), None).origin
    assert not caplog.text
    saved(tmp_path, rows[:3], digests=[7, 8, 7])
    assert "1 pair(s) of names" in caplog.text and "'p0' and 'p2'" in caplog.text
    rows[9] = 0.8 * rows[4] + 0.6 * rows[9]
    assert "too high" in search_threshold(pipeline, saved(tmp_path, rows), None).origin
    assert "'p4' and 'p9'" in caplog.text


def test_the_command_and_python_agree_on_photos_and_on_names_that_print_alike(svface, gallery, tmp_path):
    people_folder(tmp_path / "people", people=1, shots=2)
    rows = "person_000/0.jpg,Anna Lee\nperson_000/1.jpg,Anna\xa0Lee\n"
    (tmp_path / "people/list.csv").write_text(rows, "utf-8")
    svface("enroll", "m.onnx", "people/list.csv", "g", *PLAIN)
    gallery.enroll(" Anna  Lee", sorted(tmp_path.glob("people/*/*.jpg")))
    assert gallery.embeddings()[1] == ["Anna Lee"] * 2


def test_a_set_of_crops_is_identified_without_the_detector(svface, embed, tmp_path):
    svface("pack", people_folder(tmp_path / "people", side=112), "packed")
    svface("enroll", "m.onnx", "packed", "g")
    found = svface("identify", "m.onnx", "g", "packed", "--json").lines
    assert found and all(line["faces"][0]["score"] == pytest.approx(1) for line in found)


def test_a_stored_threshold_is_taken_for_the_rate_divided_by_the_faces(svface, embed, tmp_path):
    svface("enroll", "m.onnx", people_folder(tmp_path / "people", people=5, shots=2), "g", *PLAIN)
    identify = "identify", "m.onnx", "g", "people/person_003/0.jpg", *PLAIN, "--json"
    said = svface(*identify)
    (face,) = said.json["faces"]
    assert (face["person"], face["nearest"], said.json["threshold"]) == (None, "person_003", None)
    assert "--store-thresholds" in said.err
    with pytest.raises(NoThreshold):
        svface(*identify, "--far", 0.1)

    points = [
        Threshold(far=far, cosine=cosine, tar=1) for far, cosine in ((0.01, 0.5), (1e-3, 0.6), (1e-4, 0.7))
    ]
    counts = dict.fromkeys(["people", "images", "genuine_pairs", "impostor_pairs"], 1)
    on = MeasuredOn(data="d", preprocessing="RGB, (x - 127.5) / 127.5", flip=False, **counts)
    store_thresholds(tmp_path / "m.onnx", Thresholds(points=points, measured_on=on))
    for flags, expected in ([], 0.6), (["--far", 0.1], 0.5), (["--far", 0.009], 0.7):
        found = svface(*identify, *flags).json
        assert found["threshold"] == expected and found["faces"][0]["person"] == "person_003"


def test_another_model_or_preprocessing_is_refused(svface, gallery, tmp_path):
    gallery.enroll("anna", picture(0))
    pooling_model(tmp_path / "other.onnx", seed=1)
    pooling_model(tmp_path / "narrow.onnx", dim=8)
    people_folder(tmp_path / "people")
    for model in ["other.onnx"], ["narrow.onnx"], ["m.onnx", "--bgr"]:
        for words in ["enroll", *model, "people", "g"], ["identify", *model, "g", "people"]:
            with pytest.raises(InputError, match="enrolled with another model"):
                svface(*words, *PLAIN)
    with pytest.raises(InputError, match="is no gallery"):
        svface("enroll", "m.onnx", "people", "people", *PLAIN)
    assert gallery.people == ["anna"]


def test_thresholds_are_for_whoever_embedded_the_faces_that_are_there_now(svface, embed, tmp_path):
    def threshold(model, flip=False):
        return Gallery("g", Recognizer(model, aligned=True, flip=flip)).threshold(0.1)

    pooling_model(tmp_path / "student.onnx", seed=1)
    student, spaces = onnx.load("student.onnx"), spaces_of(open_embedder("m.onnx")).tolist()
    onnx.helper.set_model_props(student, {"provenance": json.dumps({"spaces": spaces})})
    settings = describe(ModelSettings.stored({"name": "student", "dim": 32, "side": 32}))
    student.metadata_props.extend(onnx.StringStringEntryProto(key=k, value=v) for k, v in settings.items())
    onnx.save(student, "student.onnx")
    people_folder(tmp_path / "all", people=12, shots=2)
    people_folder(tmp_path / "some", people=3, shots=2)

    svface("enroll", "m.onnx", "all", "g", *PLAIN)
    assert threshold("m.onnx")
    with pytest.raises(NoThreshold, match="embedded with --no-flip"):
        threshold("m.onnx", flip=True)
    assert "will need --threshold" in svface("enroll", "student.onnx", "some", "g", "--replace", *PLAIN).err
    for model in "m.onnx", "student.onnx":
        with pytest.raises(NoThreshold, match="another model's"):
            threshold(model)
    svface("enroll", "student.onnx", "all", "g", "--replace", *PLAIN)
    assert threshold("student.onnx")
    with pytest.raises(NoThreshold, match="another model's"):
        threshold("m.onnx")


def test_a_collapsed_model_names_nobody_whatever_the_threshold(svface, embed, tmp_path):
    wrong = "--mean", 5000, "--std", 127.5, *PLAIN
    svface("enroll", "m.onnx", people_folder(tmp_path / "people"), "g", *wrong)
    said = svface("identify", "m.onnx", "g", "people", "--threshold", 0.5, "--json", *wrong)
    assert {line["faces"][0]["person"] for line in said.lines} == {None} and "nearly the same" in said.err


def test_changes_at_once_are_all_kept_and_an_open_gallery_follows_them(gallery, tmp_path):
    recognizer = Recognizer(tmp_path / "m.onnx", aligned=True, flip=False)
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(lambda who: Gallery(tmp_path / "g", recognizer).enroll(str(who), picture(who)), range(8))
        )
    assert sorted(gallery.people) == list("01234567")
    assert gallery.identify(picture(3, 1), threshold=0.9)[0].person == "3"
    Gallery(tmp_path / "g", recognizer).remove("3")
    assert gallery.identify(picture(3, 1), threshold=0.9)[0].person is None


KILLED = """import os, signal, sys, svface
from svface.pipelines.runtime import files
files.publish = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
svface.Gallery("g", svface.Recognizer("m.onnx", aligned=True, device="cpu")).enroll("ben", "ben.jpg")"""


def test_a_kill_leaves_the_gallery_as_it_was_and_its_remains_go_with_the_next_change(gallery, tmp_path):
    gallery.enroll("anna", picture(0))
    (tmp_path / "ben.jpg").write_bytes(encode(picture(1)))
    assert run([sys.executable, "-c", KILLED], tmp_path).returncode == -signal.SIGKILL
    assert gallery.people == ["anna"] and len(list((tmp_path / "g").glob(".gallery*"))) == 1
    (tmp_path / "g/.tmp_notes").write_text("mine")
    gallery.remove("anna")
    assert {path.name for path in (tmp_path / "g").iterdir()} - {".lock"} == {
        "gallery.safetensors",
        ".tmp_notes",
    }


def test_a_damaged_or_newer_gallery_is_explained(gallery, tmp_path):
    gallery.enroll("anna", picture(0))
    whole = (file := tmp_path / "g/gallery.safetensors").read_bytes()
    arrays = load_file(file)
    for damaged in whole[:-3], whole[:-60] + bytes([whole[-60] ^ 1]) + whole[-59:], b"":
        file.write_bytes(damaged)
        with pytest.raises(InputError, match="cannot be read as a gallery"):
            gallery.enroll("ben", picture(1))
        assert file.read_bytes() == damaged
    save_file(arrays, file, {"svface_gallery_format": "4"})
    with pytest.raises(InputError, match="Upgrade svface"):
        gallery.threshold()


@pytest.mark.quick
@pytest.mark.parametrize("stored", ["format_1", "format_2", "format_3"])
def test_a_stored_gallery_opens_and_grows(embed, tmp_path, stored):
    """Never write it again: users have such files. It holds two of `picture`'s patterns."""
    shutil.copytree(Path(__file__).with_name(stored), tmp_path / "old")
    gallery = Gallery(tmp_path / "old", Recognizer(tmp_path / "m.onnx", aligned=True, flip=False))
    rows, names = gallery.embeddings()
    assert names == ["anna", "José 王"]
    np.testing.assert_allclose(rows, embed([picture(0), picture(1)]), atol=1e-5)
    gallery.enroll("ben", picture(2))
    assert [gallery.identify(picture(who), threshold=0.9)[0].person for who in range(3)] == [*names, "ben"]
    pooling_model(tmp_path / "other.onnx", seed=1)
    with pytest.raises(InputError, match="another model"):
        Gallery(tmp_path / "old", Recognizer(tmp_path / "other.onnx", aligned=True))


def test_every_face_is_found_and_named_and_drawn_without_torch(tmp_path):
    pooling_model(tmp_path / "m.onnx", side=112)
    photo, boxes, landmarks = scene((70, 80, 0.8), (180, 75, 0.9), (290, 85, 0.8), width=360)
    for name, left in ("left", 10), ("middle 王", 120):
        (tmp_path / "people" / name).mkdir(parents=True)
        (tmp_path / "people" / name / "1.png").write_bytes(encode(photo[:, left : left + 120].copy(), "PNG"))
    (tmp_path / "photos").mkdir()
    for name, file in ("all.png", encode(photo, "PNG")), ("none.jpg", encode(WALL)), ("torn.jpg", b"?"):
        (tmp_path / "photos" / name).write_bytes(file)

    assert light_svface(tmp_path, "enroll", "m.onnx", "people", "g").returncode == 0
    words = "identify", "m.onnx", "g", "photos", "--threshold", "0.97", "--draw", "drawn", "--json"
    everyone, nobody, torn = map(json.loads, light_svface(tmp_path, *words).stdout.splitlines())
    faces = sorted(everyone["faces"], key=lambda face: face["box"])
    assert [face["person"] for face in faces] == ["left", "middle 王", None]
    assert np.abs([face["box"] for face in faces] - boxes).mean() < 8
    assert nobody["faces"] == torn["faces"] == [] and "no_face" in nobody and "error" in torn
    drawn = cv2.imread(str(tmp_path / "drawn/all.png.jpg"))[..., ::-1].astype(int)
    edges = [drawn[100, round(face["box"][0]) - 1 :][:3].max(0) for face in faces]
    assert all(green > 170 for _, green, _ in edges)

    recognizer = Recognizer(tmp_path / "m.onnx")
    found, none = recognizer.faces_in_each([photo, WALL])
    assert np.abs(found[0].landmarks - landmarks[1]).mean() < 4 and found[0].crop.shape == (112, 112, 3)
    assert none == [] and len(found) == 3
    rows = recognizer.embed([WALL, photo], missing="nan")
    assert np.isnan(rows[0]).all() and rows[1] @ found[0].embedding > 0.9999
    with pytest.raises(NoFace):
        Gallery(tmp_path / "g", recognizer).enroll("wall", [photo, WALL])
