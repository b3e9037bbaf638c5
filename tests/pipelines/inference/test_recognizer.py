import io
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from support.datasets import encode, picture
from support.images import embed_photos
from support.models import settled_model
from support.photos import portraits, scene
from svface import open_detector
from svface.launcher import cli
from svface.pipelines.data.photos.images import decode_image
from svface.pipelines.detect.files import locate
from svface.pipelines.inference import cropping
from svface.pipelines.inference.recognizer import NoFace, Recognizer
from svface.pipelines.models.files.weights import save_model
from svface.pipelines.runtime.errors import InputError


@pytest.fixture
def model(tmp_path):
    portraits(tmp_path / "photos", ["a", "b"])
    save_model(*settled_model(side=112), path := tmp_path / "model.safetensors")
    return path


def test_it_gives_what_the_command_does_for_every_kind_of_photo(model, tmp_path):
    embed_photos(model, tmp_path / "photos", tmp_path / "all.npz")
    expected, paths = np.load(tmp_path / "all.npz")["embeddings"], sorted(tmp_path.glob("photos/*/*"))
    faces = Recognizer(str(model))
    photos = [paths[0], str(paths[1]), paths[2].read_bytes(), decode_image(paths[3].read_bytes())]
    np.testing.assert_allclose(faces.embed(photos), expected, atol=1e-3)
    assert faces.embed(photos[3]).shape == (16,) and faces.embed([]).shape == (0, 16)
    assert faces.compare(paths[0], paths[2]) == pytest.approx(expected[0] @ expected[2], abs=1e-3)


def test_a_pil_image_gives_what_its_file_does(model, tmp_path):
    faces, photo = Recognizer(model), Image.open(tmp_path / "photos/a/0.jpg")
    sideways, grey = Image.Exif(), np.array(photo.convert("L"))
    sideways[0x0112] = 6
    photo.rotate(90).save(tmp_path / "exif.png", exif=sideways)
    Image.fromarray(grey.astype(np.uint16) << 8).save(tmp_path / "deep.png")
    for mode in "RGBA", "L", "P":
        photo.convert(mode).save(tmp_path / f"{mode}.png")
    paths = sorted(tmp_path.glob("*.png"))
    np.testing.assert_array_equal(faces.embed(list(map(Image.open, paths))), faces.embed(paths))
    by_image, by_array = open_detector().detect([Image.open(tmp_path / "exif.png"), np.array(photo)])
    np.testing.assert_allclose(by_image.boxes, by_array.boxes, atol=1e-3)
    with pytest.raises(InputError, match="photo 0: the image's mode, F"):
        faces.embed(photo.convert("F"))


def test_one_photo_is_never_taken_for_a_list(model, tmp_path):
    faces, path = Recognizer(model), tmp_path / "photos/a/0.jpg"
    expected = faces.embed(path)
    with path.open("rb") as file:
        np.testing.assert_array_equal(faces.embed(file), expected)
    for photo in str(path), io.BytesIO(path.read_bytes()), bytearray(path.read_bytes()), Image.open(path):
        np.testing.assert_array_equal(faces.embed_with_faces(photo)[0], [expected])
    assert [len(found.boxes) for found in open_detector().detect(str(path))] == [1]
    with Image.open(path) as closed:
        pass
    for photo, cause in (io.BytesIO(), "is empty"), (closed, "is closed"):
        with pytest.raises(InputError, match=cause):
            faces.embed(photo)


def test_a_photo_that_gives_no_embedding_is_named(model, tmp_path):
    faces = Recognizer(model)
    with pytest.raises(NoFace, match="photo 1: no face"):
        faces.embed([tmp_path / "photos/a/0.jpg", np.zeros((200, 200, 3), np.uint8)])
    with pytest.raises(InputError, match=r"none\.jpg: the file cannot be read"):
        faces.embed(tmp_path / "none.jpg")
    with pytest.raises(InputError, match="is a NoneType"):
        faces.embed(None)
    with pytest.raises(InputError, match="float64 of shape"):
        faces.embed(np.zeros((9, 9, 3)))
    assert Recognizer(model, aligned=True).compare(picture(0), picture(0)) == pytest.approx(1)


def test_turned_photos_are_counted_and_doubtful_ones_are_named(model, tmp_path, monkeypatch, caplog):
    upright = decode_image((photo := tmp_path / "photos/a/0.jpg").read_bytes())
    (tmp_path / "photos/a/turned.png").write_bytes(encode(np.rot90(upright).copy(), "PNG"))
    embedded = embed_photos(model, tmp_path / "photos", tmp_path / "all.npz")
    assert (embedded.turned, embedded.doubtful) == (1, []) and "upright" not in caplog.text
    assert Recognizer(model).compare(upright, np.rot90(upright)) > 0.99

    find = cropping.main_faces
    monkeypatch.setattr(
        cropping, "main_faces", lambda *a: [face._replace(doubtful=True) for face in find(*a)]
    )
    assert len(embed_photos(model, tmp_path / "photos", tmp_path / "anew.npz").doubtful) == 5
    Recognizer(model).embed(photo)
    assert "5 photo(s) may not be upright" in caplog.text and "0.jpg: may not be upright" in caplog.text


def test_a_detector_is_taken_by_its_name_or_path(model, tmp_path):
    expected = Recognizer(model).embed(photo := tmp_path / "photos/a/0.jpg")
    for detector in "default", str(locate("default")), locate("default"):
        np.testing.assert_array_equal(Recognizer(model, detector=detector).embed(photo), expected)


def test_compare_says_how_many_faces_it_saw_and_which_it_took(model, tmp_path, monkeypatch):
    monkeypatch.setattr(cli.root, "start_logging", lambda _: None)  # it would outlast the test
    photo, boxes, _ = scene((60, 80, 0.6), (190, 80, 1.0), width=320)
    (two := tmp_path / "two.jpg").write_bytes(encode(photo, quality=95))
    words = [
        "compare",
        str(model),
        str(one := tmp_path / "photos/a/0.jpg"),
        str(two),
        "--std",
        "9,8,7",
        "--bgr",
    ]
    said = CliRunner().invoke(cli.app, words, catch_exceptions=False).stdout
    assert "0.jpg: 1 face" in said and "two.jpg: 2 faces; took the largest" in said

    result = json.loads(CliRunner().invoke(cli.app, [*words, "--json"]).stdout)
    assert [photo["faces"] for photo in result["photos"]] == [1, 2]
    assert result["photos"][1]["box"] == pytest.approx(boxes[1], abs=15)
    assert result["cosine"] == pytest.approx(Recognizer(model, std=(9, 8, 7), bgr=True).compare(one, two))
    assert result["preprocessing"] == "BGR, (x - 127.5) / [R 9, G 8, B 7]"


def test_it_imports_nothing_of_training(model, tmp_path):
    code = f"""
import sys
from svface.pipelines.inference.recognizer import Recognizer
Recognizer({str(model)!r}).embed({str(tmp_path / "photos/a/0.jpg")!r})
sys.exit(bool({{"deepspeed", "nvidia.dali"}} & set(sys.modules)))
"""
    subprocess.run([sys.executable, "-c", code], check=True)
