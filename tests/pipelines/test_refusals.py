"""Input that could only give a wrong result is refused."""

import shutil
from functools import partial

import numpy as np
import pytest
from PIL import Image

from support.datasets import people_folder, picture
from support.models import pooling_model
from support.photos import scene
from support.training import configured, run_all
from svface import (
    FaceConfig,
    Gallery,
    InputError,
    NoFace,
    NoThreshold,
    PoorFace,
    Recognizer,
    load_config,
    train,
)
from svface.pipelines.evaluate.formats.megaface_lists import read_labelled
from svface.pipelines.inference.unaligned import is_unaligned
from svface.pipelines.recognize import training_data
from svface.pipelines.recognize.preflight import check_run
from svface.pipelines.recognize.run import train_faces
from svface.pipelines.recognize.training_data import open_training_data

PLAIN = "--aligned", "--no-flip"


def test_whole_photos_are_not_embedded_as_crops(svface, tmp_path):
    pooling_model(tmp_path / "m.onnx")
    for name in "a/0", "a/1", "b/0", "b/1":
        (file := tmp_path / f"people/{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scene((190, 80, 0.9), width=260)[0]).save(file)
    (tmp_path / "people/pairs.txt").write_text("a/0.png a/1.png 1\nb/0.png a/1.png 0\n" * 10)
    for line in (
        "eval pairs m.onnx people/pairs.txt",
        "embed m.onnx people e.npz --aligned",
        "clean m.onnx people out",
    ):
        with pytest.raises(InputError, match="its faces are not aligned"):
            svface(*line.split())
    with pytest.raises(NoFace, match="a whole photo"):
        Recognizer("m.onnx", aligned=True).embed(file)


def test_real_crops_of_another_size_are_told_from_photos(real_data):
    for person in sorted((real_data / "lfw/photos").iterdir())[:8]:
        photo = min(person.iterdir())
        crop = Image.open(real_data / "lfw/test" / person.name / photo.name).resize((224, 224))
        assert is_unaligned(np.array(Image.open(photo))) and not is_unaligned(np.array(crop))


def test_lists_whose_labels_cannot_be_meant(svface, tmp_path):
    pooling_model(tmp_path / "m.onnx")
    people_folder(tmp_path / "people", 2)
    rows = "person_000/0.jpg person_000/0.jpg 0\nperson_000/0.jpg person_001/0.jpg 1\n"
    (tmp_path / "people/pairs.txt").write_text(rows * 50)
    with pytest.raises(InputError, match="reversed"):
        svface("eval", "pairs", "m.onnx", "people/pairs.txt")
    (probes := tmp_path / "people/probes.txt").write_text("person_000/0.jpg x\nperson_001/0.jpg x\n")
    with pytest.raises(InputError, match="of one person, 'x'"):
        read_labelled(probes)


def test_one_training_set_twice(tmp_path):
    shutil.move(people_folder(tmp_path / "named", 2) / "person_000", tmp_path / "named/0")
    shutil.move(tmp_path / "named/person_001", tmp_path / "named/1")
    keys = {"data.train": [tmp_path / "named"] * 2, "out": tmp_path / "run"}
    with pytest.raises(InputError, match="twice"):
        open_training_data(load_config(FaceConfig, "smoke", keys))
    assert (
        open_training_data(
            load_config(FaceConfig, "smoke", keys | {"data.same_names": "separate"})
        ).num_classes
        == 4
    )


def test_a_new_run_refuses_a_set_of_whole_photos_and_a_begun_one_goes_on(tmp_path, monkeypatch):
    for name in "a/0", "a/1", "b/0", "b/1":
        (file := tmp_path / f"photos/{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scene((190, 80, 0.9), width=260)[0]).save(file)
    crops = people_folder(tmp_path / "crops", side=128)
    config = configured(f"[{crops},{tmp_path / 'photos'}]", tmp_path / "run", "train.steps=1")
    with pytest.raises(InputError, match=r"faces of \S+photos are not aligned"):
        train(config)
    with monkeypatch.context() as earlier:
        earlier.setattr(training_data, "are_unaligned", lambda _: False)
        train(config)
    assert len(open_training_data(config)) == 16


def test_a_validation_set_with_reversed_labels_is_scored_as_it_was_meant(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(caplog.handler, "setLevel", lambda _: None)  # a DeepSpeed engine would raise it
    people = people_folder(tmp_path / "people", side=16)
    rows = "person_000/0.jpg person_000/0.jpg {}\nperson_000/0.jpg person_001/0.jpg {}\n" * 50
    (people / "right.txt").write_text(rows.format(*[1, 0] * 50))
    (people / "wrong.txt").write_text(rows.format(*[0, 1] * 50))
    both = f"data.val=[{people / 'right.txt'},{people / 'wrong.txt'}]"
    scores = train(configured(people, tmp_path / "run", both, "train.steps=10")).val
    assert scores["wrong"] == scores["right"] > 0.9
    assert "wrong.txt: its labels are reversed" in caplog.text and "right.txt: its" not in caplog.text


def test_no_verdict_rests_on_an_assumed_scaling_under_which_strangers_are_alike(svface, tmp_path):
    pooling_model(tmp_path / "m.onnx")
    for person, shot in np.ndindex(12, 2):  # all bright, so that about 0.75 of each embedding is shared
        (file := tmp_path / f"people/{person}/{shot}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(person, shot) // 2 + 105).save(file)
    store = "eval", "verify", "m.onnx", "people", *PLAIN, "--far", 0.1, "--store-thresholds"
    with pytest.raises(InputError, match=r"gets no thresholds.*that was assumed"):
        svface(*store)
    svface("enroll", "m.onnx", "people", "g", *PLAIN)
    with pytest.raises(NoThreshold, match="that was assumed"):
        Gallery("g", Recognizer("m.onnx", aligned=True, flip=False)).identify(file, threshold=0.4)
    svface(*store, "--mean", 127.5, "--std", 127.5)
    (match,) = Gallery("g", Recognizer("m.onnx", aligned=True, flip=False)).identify(file, threshold=0.9)
    assert match.person == "11"


@pytest.mark.parametrize("images", ["people", "people/person_000", "people/person_000/0.jpg"])
def test_a_collapsed_model_writes_no_embeddings(svface, tmp_path, images):
    pooling_model(tmp_path / "m.onnx")
    people_folder(tmp_path / "people")
    with pytest.raises(InputError, match="nearly the same embedding"):
        svface("embed", "m.onnx", images, "e.npz", *PLAIN, "--mean", 5000)
    assert not (tmp_path / "e.npz").exists()
    svface("embed", "m.onnx", images, "e.npz", *PLAIN)
    assert (tmp_path / "e.npz").exists()


def test_a_collapsed_model_cleans_nothing(svface, tmp_path):
    pooling_model(tmp_path / "m.onnx")
    people_folder(tmp_path / "people")
    with pytest.raises(InputError, match=r"m\.onnx: .*nearly the same embedding.*--mean"):
        svface("clean", "m.onnx", "people", "out", "--mean", 5000)
    assert not (tmp_path / "out").exists()
    svface("clean", "m.onnx", "people", "out")
    assert (tmp_path / "out/decisions.csv").exists()


def test_a_collapsed_model_teaches_nobody(tmp_path):
    pooling_model(tmp_path / "m.onnx")
    people_folder(tmp_path / "people")
    given = tmp_path / "people", tmp_path / "run", f"distill.teacher={tmp_path}/m.onnx"
    check_run(configured(*given), 1)
    config = configured(*given, "distill.mean=5000")
    with pytest.raises(InputError, match=r"distill\.teacher: .*nearly the same embedding.*distill\.mean"):
        check_run(config, 1)
    (outcome,) = run_all(1, partial(train_faces, config))
    assert "nearly the same embedding" in outcome.error(InputError) and not config.out.exists()


def test_no_photo_is_enrolled_under_two_names(svface, tmp_path):
    pooling_model(tmp_path / "m.onnx")
    people = people_folder(tmp_path / "people", people=2, shots=1)
    for name in "ann", "anne":
        (people / name).mkdir()
        Image.fromarray(picture(7)).save(people / name / "0.png")
    done = svface("enroll", "m.onnx", "people", "g", *PLAIN, "--json").json
    assert done["without_a_face"] == ["ann", "anne"] and "filed under 'anne' too" in done["skipped"][0]
    gallery, photo = Gallery("g", Recognizer("m.onnx", aligned=True, flip=False)), people / "person_000/0.jpg"
    for replace in False, True:
        with pytest.raises(PoorFace, match="filed under 'person_000' too"):
            gallery.enroll("ben", photo, replace=replace)
        assert gallery.enroll("person_000", photo, replace=replace) == []
    gallery.remove("person_000")
    assert gallery.enroll("ben", photo) == []
