"""Input that could only give a wrong result is refused."""

import shutil

import numpy as np
import pytest
from PIL import Image

from support.datasets import people_folder
from support.models import pooling_model
from support.photos import scene
from svface import FaceConfig, InputError, NoFace, Recognizer, load_config
from svface.pipelines.evaluate.formats.megaface_lists import read_labelled
from svface.pipelines.inference.unaligned import is_unaligned
from svface.pipelines.recognize.training_data import open_training_data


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
