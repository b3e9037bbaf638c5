import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from support.datasets import people_folder, picture
from support.models import pairs_bin, pooling_model, settled_model
from svface import Gallery, InputError, NoThreshold, Recognizer, SvfaceError, export
from svface.pipelines.models.files.weights import save_model

CROPS = [picture(100 + person) for person in range(8)]


@pytest.fixture
def crops(tmp_path):
    return people_folder(tmp_path / "crops", people=20, shots=3)


@pytest.mark.parametrize(("precision", "smaller", "least"), [("float16", 1.9, 0.9999), ("int8", 3, 0.98)])
def test_a_smaller_file_gives_what_torch_does_and_reports_it(
    svface, crops, tmp_path, precision, smaller, least
):
    network, settings = settled_model("small", dim=64)
    save_model(network, settings, tmp_path / "m.safetensors")
    pairs_bin(tmp_path / "dev.bin", 40)
    flags = "--precision", precision, "--calibrate", crops, "--val", "dev.bin", "--json"
    found = svface("export", "m.safetensors", "small.onnx", *flags).json

    images = np.stack(CROPS).transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1
    onnx.checker.check_model(tmp_path / "small.onnx")
    (rows,) = onnxruntime.InferenceSession(tmp_path / "small.onnx").run(None, {"images": images})
    expected = network.eval()(torch.from_numpy(images))
    assert (
        rows.dtype == np.float32 and torch.cosine_similarity(torch.from_numpy(rows), expected).min() > least
    )
    assert least < found["min_cosine"] < found["cosine"] < 1 and found["speedup"] > 0
    assert found["bytes"] == (tmp_path / "small.onnx").stat().st_size < found["float32_bytes"] / smaller
    for model, key in ("small.onnx", ""), ("m.safetensors", "float32_"):
        scored = svface("eval", "pairs", model, "dev.bin", "--json").json
        assert [found["val"][key + name] for name in ("accuracy", "threshold")] == pytest.approx(
            [scored["accuracy"], scored["threshold"]]
        )
    with pytest.raises(InputError, match="already"):
        export("small.onnx", "again.onnx", precision="float16")


@pytest.mark.quick
def test_a_foreign_file_keeps_its_preprocessing_and_its_gallery_and_loses_its_thresholds(
    svface, crops, tmp_path
):
    embed = pooling_model(tmp_path / "m.onnx")
    svface("eval", "verify", "m.onnx", crops, "--aligned", "--bgr", "--store-thresholds")
    svface("enroll", "m.onnx", crops, "g", "--aligned", "--bgr")
    said = svface("export", "m.onnx", "int8.onnx", "--precision", "int8", "--calibrate", crops, "--bgr")
    assert "never carried over" in said.err

    recognizer = Recognizer("int8.onnx", aligned=True, flip=False)
    assert ((recognizer.embed(CROPS) * embed([crop[..., ::-1] for crop in CROPS])).sum(1) > 0.99).all()
    with pytest.raises(NoThreshold):
        recognizer.threshold()
    gallery = Gallery("g", Recognizer("int8.onnx", aligned=True))
    assert gallery.identify(picture(4, shot=7))[0].person == "person_004"
    with pytest.raises(InputError, match="with other preprocessing"):
        Gallery("g", Recognizer("int8.onnx", bgr=False))


def test_a_file_that_fails_its_check_does_not_appear(crops, tmp_path):
    """Two large weights cancel in float32. In int8 they leave no steps for the others."""
    pooling_model(tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx")
    weights = onnx.numpy_helper.to_array(model.graph.initializer[0])
    model.graph.node.insert(2, onnx.helper.make_node("Concat", ["b", "b"], ["c"], axis=1))
    model.graph.node[3].input[0] = "c"
    large = np.random.default_rng(0).normal(0, 1e4, weights.shape).astype(np.float32)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.r_[weights + large, -large], "w"))
    onnx.save(model, tmp_path / "m.onnx")
    for precision in "int8", "float16":
        with pytest.raises(SvfaceError, match="not written, because its embeddings"):
            export(tmp_path / "m.onnx", tmp_path / "out/small.onnx", precision=precision, calibrate=crops)
    assert not list((tmp_path / "out").iterdir())


def test_what_cannot_work_is_refused(crops, tmp_path):
    pooling_model(tmp_path / "m.onnx")
    photos, few = people_folder(tmp_path / "photos", side=64), people_folder(tmp_path / "few", people=1)
    for out, options, said in (
        ("x.onnx", {"precision": "int8"}, "Add --calibrate"),
        ("x.onnx", {"calibrate": crops}, "Add --precision"),
        ("x.safetensors", {"precision": "float16"}, "only ONNX"),
        ("m.onnx", {"precision": "float16"}, "also the input"),
        ("x.onnx", {"precision": "int8", "calibrate": photos}, "seem to be photos"),
        ("x.onnx", {"precision": "int8", "calibrate": few}, "gave 3 readable crops"),
    ):
        with pytest.raises(InputError, match=said):
            export(tmp_path / "m.onnx", tmp_path / out, **options)
    assert not list(tmp_path.glob("x*"))
