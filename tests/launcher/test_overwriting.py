"""A command replaces what it can make again, and any other file only when asked."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
from matplotlib.figure import Figure
from typer.testing import CliRunner

from support.datasets import people_folder
from support.models import THRESHOLDS, pooling_model, settled_model
from support.photos import labelled_photos
from svface.launcher import cli
from svface.pipelines.demo.prepare import prepare_demo
from svface.pipelines.demo.synthetic_sets import write_photos
from svface.pipelines.detect.weights import load_network, save_network
from svface.pipelines.models.files.thresholds import read_thresholds, store_thresholds
from svface.pipelines.models.files.weights import save_model
from svface.pipelines.runtime.errors import InputError


def save_unnamed(state, path):
    with path.open("wb") as file:
        torch.save(state, file)


THEIRS = {
    ".pt": lambda path: save_unnamed({"weight": torch.ones(1)}, path),
    ".npz": lambda path: np.savez(path, embeddings=np.ones(3)),
    **dict.fromkeys((".png", ".svg", ".pdf"), lambda path: Figure(figsize=(5, 4)).savefig(path)),
    ".onnx": lambda path: path.write_bytes(b"not even ONNX"),
    ".safetensors": lambda path: safetensors.numpy.save_file({"weight": np.ones(3)}, path),
}


@pytest.fixture
def svface(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.root, "start_logging", lambda _: None)  # it would outlast the test
    return lambda line: CliRunner().invoke(cli.app, line.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    "line",
    [
        "export tiny.safetensors out.onnx",
        "export tiny.safetensors out.safetensors",
        "export mbf.safetensors out.pt",
        "embed tiny.safetensors people --aligned out.npz",
        "detector export default out.onnx",
        "detector export default out.safetensors",
        *(f"detector eval default label.txt --curves out.{kind}" for kind in ("png", "svg", "pdf")),
    ],
)
def test_a_users_file_needs_the_flag(svface, tmp_path, line):
    save_model(*settled_model(), tmp_path / "tiny.safetensors")
    if "mbf" in line:
        save_model(*settled_model("mbf", side=112), tmp_path / "mbf.safetensors")
    people_folder(tmp_path / "people")
    labelled_photos(tmp_path, 2)
    out = tmp_path / line.split()[-1]
    THEIRS[out.suffix](out)
    theirs = out.read_bytes()
    with pytest.raises(InputError, match=f"{out.name}: already exists.*--overwrite"):
        svface(line)
    assert out.read_bytes() == theirs
    assert svface(f"{line} --overwrite").exit_code == 0 and out.read_bytes() != theirs
    assert svface(line).exit_code == 0


@pytest.mark.parametrize("out", ["out.onnx", "out.safetensors", "out.onnx --precision float16"])
def test_an_export_keeps_another_model_and_the_thresholds_of_the_same(svface, tmp_path, out):
    network, settings = settled_model()
    save_model(network, settings, tmp_path / "first.safetensors")
    next(network.parameters()).data += 0.01
    save_model(network, settings, tmp_path / "second.safetensors")
    svface(f"export first.safetensors {out}")
    store_thresholds(file := tmp_path / out.split()[0], THRESHOLDS)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for source, cause in (
        ("second.safetensors", "another model"),
        ("first.safetensors --bgr", "preprocessing"),
    ):
        with pytest.raises(InputError, match=f"{cause}.*--overwrite"):
            svface(f"export {source} {out}")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    svface(f"export first.safetensors {out}")
    assert read_thresholds(file) == THRESHOLDS
    svface(f"export second.safetensors {out} --overwrite")
    assert read_thresholds(file) is None


def test_a_detector_keeps_other_weights(svface, tmp_path):
    network, architecture = load_network("default")
    next(network.parameters()).data += 0.01
    save_network(network, architecture, tmp_path / "ours.safetensors")
    with pytest.raises(InputError, match="holds another model"):
        svface("detector export default ours.safetensors")


def test_the_demo_keeps_a_users_deployed_folder(tmp_path):
    (tmp_path / "deployed").mkdir()
    with pytest.raises(InputError, match="deployed/ would be lost"):
        prepare_demo(tmp_path)


def test_a_detector_does_not_replace_a_face_model(svface, tmp_path):
    save_model(*settled_model(), tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="already exists"):
        svface("detector export default model.safetensors")


@pytest.mark.parametrize("line", ["export run model.pt", "demo --out ."])
def test_arcface_torchs_model_and_a_users_list_stay(svface, tmp_path, line):
    torch.save(torch.nn.Linear(1, 1).state_dict(), tmp_path / "model.pt")
    (tmp_path / "run").mkdir()
    (tmp_path / "held-out.txt").write_text("mine")
    with pytest.raises(InputError, match=r"model\.pt: already exists|held-out\.txt would be lost"):
        svface(line)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("export tiny.safetensors run/model.safetensors", "the result of a run"),
        ("export tiny.safetensors link.safetensors", "the result of a run"),
        ("detector export ours.safetensors ./ours.safetensors --half", "also the input"),
    ],
)
def test_weights_that_may_be_the_only_copy_need_the_flag(svface, tmp_path, line, cause):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").touch()
    for name in "tiny.safetensors", "run/model.safetensors":
        save_model(*settled_model(), tmp_path / name)
    (tmp_path / "link.safetensors").symlink_to("run/model.safetensors")
    svface("detector export default ours.safetensors")
    with pytest.raises(InputError, match=cause):
        svface(line)
    assert svface(f"{line} --overwrite").exit_code == 0


def test_the_demo_tells_its_own_list_from_a_users(svface, tmp_path):
    write_photos(tmp_path / "photos", people=6, photos_each=2)
    svface("align photos crops")
    listed = tmp_path / "held-out.txt"
    listed.write_text("mine")
    demo = prepare_demo(tmp_path, photos=tmp_path / "photos")
    with pytest.raises(InputError, match="would be lost"):
        demo.hold_out()
    assert listed.read_text() == "mine"

    listed.unlink()
    demo.hold_out()
    pairs = demo.pairs.read_bytes()
    demo.pairs.unlink()  # as if it was killed between its two files
    demo.hold_out()
    shutil.rmtree(tmp_path / "crops")
    assert prepare_demo(tmp_path, photos=tmp_path / "photos").pairs.read_bytes() == pairs


def test_outputs_that_other_inputs_gave_need_the_flag(svface, tmp_path):
    pooling_model(tmp_path / "m.onnx")
    people_folder(tmp_path / "many", 4)
    people_folder(tmp_path / "few", 3)
    for people in "many", "few":
        svface(f"eval verify m.onnx {people} --aligned --save {people}.json")
    for line, out in (
        ("embed m.onnx {} --aligned", "rows.npz"),
        ("eval verify m.onnx {} --aligned --save", "scores.json"),
        ("report {}.json --out", "page.html"),
    ):
        first, second = (f"{line.format(people)} {out}" for people in ("many", "few"))
        assert svface(first).exit_code == svface(first).exit_code == 0
        before = (tmp_path / out).read_bytes()
        with pytest.raises(InputError, match=f"{out}: .*--overwrite"):
            svface(second)
        assert (tmp_path / out).read_bytes() == before
        assert svface(f"{second} --overwrite").exit_code == 0 and (tmp_path / out).read_bytes() != before
    assert svface("embed m.onnx many --aligned rows.npz").exit_code == 0  # it only adds images
