"""No verdict on a face that the model cannot recognise, and no face under somebody else's name."""

import cv2
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

from support.cleaning import decided, write_files
from support.datasets import encode
from support.models import pooling_model, settled_model
from support.photos import scene
from svface import Gallery, InputError, PoorFace, Recognizer
from svface.pipelines.inference import cropping
from svface.pipelines.inference.gallery.misfiled import misfiled
from svface.pipelines.inference.quality import QualityModel, pixel_statistics
from svface.pipelines.models.files.weights import save_model

PLAIN = "--aligned", "--no-flip"


def texture_model(path):
    """Its embedding is a crop's finest detail plus a constant, so without detail all crops are alike."""
    laplacian = np.tile(np.float32([[0, -1, 0], [-1, 4, -1], [0, -1, 0]]) / 3, (1, 3, 1, 1))
    weights = numpy_helper.from_array(laplacian, "w"), numpy_helper.from_array(np.float32([0.04]), "b")
    nodes = [
        helper.make_node("Conv", ["x", "w", "b"], ["detail"], strides=[7, 7]),
        helper.make_node("Flatten", ["detail"], ["y"]),
    ]
    shapes = {"x": ["n", 3, 112, 112], "y": ["n", 256]}
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, shapes[name])] for name in "xy")
    graph = helper.make_graph(nodes, "texture", *ends, weights)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def crop(person, shot=0, blur=0):
    own, noise = (
        np.random.default_rng(seed).normal(size=(112, 112)) for seed in ([person], [person, shot, 1])
    )
    grey = (128 + 35 * own + 22 * noise).clip(0, 255).astype(np.uint8)
    return np.dstack([cv2.GaussianBlur(grey, (0, 0), blur) if blur else grey] * 3)


def write(folder, crops):
    return write_files(folder, {f"{name}.png": encode(pixels, "PNG") for name, pixels in crops.items()})


@pytest.fixture
def recognizer(tmp_path):
    """Twelve people, of whom the first four also have a blurred photo."""
    texture_model(tmp_path / "m.onnx")
    write(tmp_path / "people", {f"p{who}/{shot}": crop(who, shot) for who in range(12) for shot in range(3)})
    write(tmp_path / "people", {f"p{who}/poor": crop(who, blur=4) for who in range(4)})
    return Recognizer(tmp_path / "m.onnx", aligned=True, flip=False)


@pytest.mark.quick
def test_poor_faces_set_no_threshold_and_get_no_verdict(svface, recognizer):
    poor, sharp = ["people/p0/poor.png", "people/p1/poor.png"], ["people/p0/0.png", "people/p0/1.png"]
    assert recognizer.compare(*poor) > 0.8
    assert len(svface("embed", "m.onnx", "people", "e.npz", *PLAIN, "--json").json["poor"]) == 4
    saved = np.load("e.npz")
    assert (saved["quality"] < 0.5).tolist() == ["poor" in path for path in saved["paths"]]
    assert recognizer.faces(sharp[0])[0].quality == pytest.approx(saved["quality"][0], abs=1e-4)
    for words in ["e.npz", "people"], ["m.onnx", "people", *PLAIN, "--store-thresholds"]:
        found = svface("eval", "verify", *words, "--far", 0.005, "--json").json
        assert (found["images"], found["poor"], found["tar"]) == (36, 4, 1) and found["threshold"] < 0.3

    assert svface("compare", "m.onnx", *sharp, *PLAIN, "--json").json["same_person"] is True
    found = svface("compare", "m.onnx", *poor, *PLAIN, "--json").json
    assert found["same_person"] is None and "p1/poor.png: the face is too" in found["undecided"]
    assert max(found["quality"]) < 0.5
    with pytest.raises(PoorFace, match=r"poor\.png: the face is too"):
        Recognizer("m.onnx", aligned=True, flip=False).same_person(sharp[0], poor[0])


def test_a_published_protocol_scores_poor_faces(svface, recognizer, tmp_path):
    rows = [
        f"p{who}/poor.png p{(who + other) % 4}/0.png {1 - other}\n" for who in range(4) for other in (0, 1)
    ]
    (tmp_path / "people/pairs.txt").write_text("".join(rows * 5))
    assert "20 genuine and 20 impostor" in " ".join(
        svface("eval", "pairs", "m.onnx", "people/pairs.txt").out.split()
    )


@pytest.mark.quick
def test_a_gallery_takes_and_names_only_what_is_recognisable(svface, recognizer, tmp_path):
    write(tmp_path / "people", {"p5/visitor": crop(99), "faint/0": crop(50) // 100})
    found = svface("enroll", "m.onnx", "people", "g", *PLAIN, "--json").json
    assert (found["people"], found["faces"], found["without_a_face"]) == (12, 36, ["faint"])
    assert "p5/visitor.png: it does not match the other faces of 'p5'" in found["skipped"]
    assert sum("too poor" in each for each in found["skipped"]) == 5
    identify = "identify", "m.onnx", "g", "people/p0", *PLAIN, "--threshold", -1
    faces = [line["faces"][0] for line in svface(*identify, "--json").lines]
    assert [(face["person"], bool(face["undecided"])) for face in faces] == [("p0", False)] * 3 + [
        (None, True)
    ]
    assert "undecided at (0, 0): the face is too" in svface(*identify).out

    gallery = Gallery("g", recognizer)
    left_out = gallery.enroll("p0", [crop(0, 7), crop(0, blur=4), crop(99)])
    assert [each.split(":")[0] for each in left_out] == ["photo 1", "photo 2"]
    with pytest.raises(PoorFace, match="Nothing was enrolled"):
        gallery.enroll("p0", crop(0, blur=4), replace=True)
    assert gallery.embeddings()[1].count("p0") == 4
    with pytest.raises(InputError, match="none of its photos can be enrolled"):
        svface("enroll", "m.onnx", write(tmp_path / "bad", {"x/0": crop(0, blur=4)}), "new", *PLAIN)
    assert not (tmp_path / "new/gallery.safetensors").exists()


def test_a_cleaning_keeps_poor_faces_with_their_label_and_joins_nobody_by_them(svface, recognizer, tmp_path):
    write(tmp_path / "people", {f"q{who}/{n}": crop(20 + who, n, 4) for who in range(3) for n in range(3)})
    write(tmp_path / "people", {"again/0": crop(1, 8), "again/1": crop(1, 9), "again/poor": crop(1, 7, 4)})
    write(tmp_path / "benchmark", {"a/0": crop(2, 9), "b/0": crop(70, blur=4)})
    words = (
        "clean",
        "m.onnx",
        "people",
        "out",
        "--against",
        "benchmark",
        "--no-flip",
        "--merge-threshold",
        0.7,
    )
    assert svface(*words, "--json").json["identities"] == 14
    poor = [f"p{who}/poor.png" for who in (0, 1, 3)] + [
        f"q{who}/{n}.png" for who in range(3) for n in range(3)
    ]
    assert decided(tmp_path / "out") == {
        **dict.fromkeys(poor, ("keep", "", "poor")),
        **{f"again/{name}.png": ("relabel", "p1", "same_person") for name in (0, 1, "poor")},
        **{f"p2/{name}.png": ("drop", "", "overlap") for name in (0, 1, 2, "poor")},
    }


def test_a_doubtful_detection_or_turn_is_undecided_and_a_bystander_is_not_enrolled(tmp_path, monkeypatch):
    pooling_model(tmp_path / "m.onnx", side=112)
    recognizer, two = Recognizer(tmp_path / "m.onnx"), scene((70, 80, 0.9), (190, 80, 0.9), width=260)[0]
    assert [face.poor for face in recognizer.faces(two)] == [None, None]
    with pytest.raises(PoorFace, match="several faces"):
        Gallery(tmp_path / "g", recognizer).enroll("anna", two)
    find = cropping.all_faces
    for change, cause in ({"score": 0.55}, "not sure"), ({"doubtful": True}, "upright"):
        monkeypatch.setattr(cropping, "all_faces", lambda *a, c=change: [f._replace(**c) for f in find(*a)])
        assert all(cause in face.poor and face.quality == 0 for face in recognizer.faces(two))


@pytest.mark.parametrize("side", [32, 112])
def test_an_untrained_model_keeps_most_real_faces_and_refuses_black_ones(real_data, tmp_path, side):
    save_model(*settled_model(side=side), tmp_path / "m.safetensors")
    recognizer = Recognizer(tmp_path / "m.safetensors", aligned=True)
    files = [min(person.iterdir()) for person in sorted((real_data / "lfw/test").iterdir())[:50]]
    assert sum(bool(face.poor) for (face,) in recognizer.faces_in_each(files)) <= 10
    assert "dark" in recognizer.faces(crop(0) // 40)[0].poor


@pytest.mark.parametrize("seed", range(5))
def test_a_minority_of_visitors_is_found_among_any_number_of_faces(seed):
    rng = np.random.default_rng(seed)
    for count in 1, 2, 3, 4, 9, 60:
        is_visitor = rng.permutation(count) < (count - 1) // 2
        rows = np.where(is_visitor[:, None], 0, rng.normal(size=512)) + 0.7 * rng.normal(size=(count, 512))
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        assert misfiled(rows, np.zeros(count, bool)).tolist() == is_visitor.tolist()


def thumbnails(crops):
    """A weak model: blur moves its embeddings little, and all faces are alike to it."""
    rows = np.float32([cv2.resize(each, (28, 28), interpolation=cv2.INTER_AREA).ravel() for each in crops])
    return rows - rows.mean(1, keepdims=True)


def test_a_weak_model_keeps_sharp_faces_and_refuses_most_blurred_ones(real_data):
    people = sorted((real_data / "lfw/test").iterdir())[:40]
    sharp = [cv2.imread(str(min(person.iterdir())))[..., ::-1].copy() for person in people]
    quality = QualityModel.probe(thumbnails, 112)

    def refused(crops):
        statistics = np.array(list(map(pixel_statistics, crops)))
        return (quality.rate(thumbnails(crops), statistics, np.zeros(len(crops), int))["cause"] > 0).mean()

    assert refused(sharp) <= 0.05 and refused([cv2.GaussianBlur(each, (0, 0), 5) for each in sharp]) > 0.5


def test_a_model_is_probed_once_and_never_taken_for_another(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def probe(sign):
        seen = []
        found = QualityModel.probe(lambda crops: seen.extend(crops) or sign * thumbnails(crops), 112)
        return len(seen), (sign * found.centres).tolist()

    count, centres = probe(1)
    assert count > 1 and probe(1) == (1, centres) and probe(-1) == (count, centres)
    for file in tmp_path.glob("svface/probes/*"):
        file.write_bytes(file.read_bytes()[:-4])
    assert probe(1) == (count, centres)
