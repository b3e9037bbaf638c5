import copy
import json

import onnx
import onnxruntime
import pytest
import torch

from support.models import load_model, settled_model
from svface.pipelines.models.files import onnx as exporting
from svface.pipelines.models.files.digest import read_metadata
from svface.pipelines.models.files.onnx import export_model, export_onnx
from svface.pipelines.models.files.weights import save_model
from svface.pipelines.models.registry import _registered
from svface.pipelines.models.settings import ModelSettings
from svface.pipelines.runtime.errors import InputError, SvfaceError


@pytest.mark.parametrize("name", ["tiny", "small", "medium", "mbf", "r18"])
def test_the_file_matches_torch_at_any_batch(tmp_path, name, capfd):
    backbone, settings = settled_model(name, dropout=0.5, std=128)
    before, random_state = copy.deepcopy(backbone.state_dict()), torch.get_rng_state()
    path = tmp_path / "model.onnx"
    assert export_onnx(backbone, settings, path) < 1e-4

    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == [path]
    assert backbone.training and torch.equal(random_state, torch.get_rng_state())
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)

    onnx.checker.check_model(path)
    session = onnxruntime.InferenceSession(path)
    assert [entry.shape for entry in session.get_inputs()] == [["batch", 3, 32, 32]]
    assert [entry.shape for entry in session.get_outputs()] == [["batch", 16]]
    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["svface_format"], metadata["mean"], metadata["std"]) == ("1", "127.5", "128.0")
    for batch in (1, 7):
        images = torch.rand(batch, 3, 32, 32) * 2 - 1
        actual = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
        torch.testing.assert_close(actual, backbone.eval()(images), rtol=1e-3, atol=1e-3)


@pytest.mark.quick
def test_a_file_that_differs_from_torch_never_appears(tmp_path, monkeypatch):
    convert = exporting.traced

    def convert_wrongly(network, *arguments):
        other = copy.deepcopy(network)
        list(other.parameters())[-1].data[0] += 0.02
        return convert(other, *arguments)

    monkeypatch.setattr(exporting, "traced", convert_wrongly)
    path = tmp_path / "model.onnx"
    path.write_text("older")
    with pytest.raises(SvfaceError, match="differ from torch"):
        export_onnx(*settled_model(), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["older"]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e38, 0])
def test_a_dead_network_is_not_exported(tmp_path, value):
    backbone, settings = settled_model()
    for parameter in backbone.parameters():
        parameter.data.fill_(value)
    with pytest.raises(SvfaceError, match="not finite"):
        export_onnx(backbone, settings, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.quick
def test_the_suffix_chooses_the_format(tmp_path):
    backbone, settings = settled_model()
    save_model(backbone.bfloat16(), settings, tmp_path / "model.safetensors")
    assert 0 < export_model(tmp_path, tmp_path / "a.onnx").max_error < 1e-4
    export_model(tmp_path, tmp_path / "a.safetensors")
    torch.testing.assert_close(
        load_model(tmp_path / "a.safetensors")[0].state_dict(), backbone.float().state_dict()
    )
    with pytest.raises(InputError, match=r"a\.h5.*\.onnx or \.safetensors"):
        export_model(tmp_path, tmp_path / "a.h5")


def test_a_path_among_the_options_does_not_reach_the_file(tmp_path, monkeypatch):
    monkeypatch.setitem(_registered, "from_file", lambda dim, side, dropout, **_: settled_model()[0])
    options = {
        "weights": "/home/anna/first.pt",
        "more": ["anna.pt"],
        "deep": {"of": "~anna", "n": 2},
        "width": 6,
    }
    settings = ModelSettings(name="from_file", dim=16, side=32, options=options)
    export_onnx(settled_model()[0], settings, file := tmp_path / "model.onnx")
    assert b"anna" not in file.read_bytes()
    assert json.loads(read_metadata(file)["options"]) == {"deep": {"n": 2}, "width": 6}
