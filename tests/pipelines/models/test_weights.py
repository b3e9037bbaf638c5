import pickle
from pathlib import Path

import onnx
import pytest
import safetensors.torch
import torch

from support.models import load_model, settled_model
from svface.pipelines.detect.weights import locate
from svface.pipelines.inference.opening import open_embedder
from svface.pipelines.models.files.metadata import describe
from svface.pipelines.models.files.weights import save_model
from svface.pipelines.runtime.errors import InputError

pytestmark = pytest.mark.quick

STORED = Path(__file__).parent / "model_v1.safetensors"
RAMP = torch.linspace(-1, 1, 768).reshape(1, 3, 16, 16)
EMBEDDING = pytest.approx([-0.26716, -1.37186, 0.29761, -0.12254], abs=1e-4)


def test_a_finished_run_loads_with_its_settings(tmp_path):
    backbone, settings = settled_model("mbf", mean=120, std=128, dropout=0.25)
    save_model(backbone.to(memory_format=torch.channels_last), settings, tmp_path / "model.safetensors")
    loaded, loaded_settings = load_model(tmp_path)
    assert loaded_settings == settings
    assert not loaded.training
    torch.testing.assert_close(loaded.state_dict(), backbone.state_dict(), rtol=0, atol=0)


def test_a_bgr_model_states_three_means_which_the_first_release_refuses():
    assert describe(settled_model(bgr=True)[1])["mean"] == "127.5,127.5,127.5"
    assert describe(settled_model(mean=[9, 9, 9])[1])["mean"] == "9.0"


def test_a_detector_is_not_taken_for_a_recognition_model():
    with pytest.raises(InputError, match="is a face detector"):
        open_embedder(locate("default"))


def test_a_version_1_file_still_gives_its_embedding():
    backbone, settings = load_model(STORED)
    assert (settings.name, settings.side, settings.mean, settings.std) == ("tiny", 16, 127.5, 128)
    assert backbone(RAMP)[0].tolist() == EMBEDDING


def test_a_version_1_onnx_file_does_too_and_a_newer_one_is_refused(tmp_path):
    embedder = open_embedder(STORED.with_suffix(".onnx"))
    assert (embedder.side, embedder.mean, embedder.std) == (16, 127.5, 128)
    assert embedder.network(RAMP.numpy())[0].tolist() == EMBEDDING

    model = onnx.load(STORED.with_suffix(".onnx"))
    onnx.helper.set_model_props(model, {"svface_format": "2"})
    onnx.save(model, tmp_path / "newer.onnx")
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        open_embedder(tmp_path / "newer.onnx")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"svface_format": "2"}, "format 2.*Upgrade"),
        ({"svface_format": ""}, "not a model that svface wrote"),
        ({"name": "r9000"}, "no network 'r9000'"),
        ({"dim": "17"}, "do not fit"),
    ],
)
def test_wrong_metadata_is_explained(tmp_path, change, message):
    backbone, settings = settled_model()
    path = tmp_path / "m.safetensors"
    safetensors.torch.save_file(backbone.state_dict(), path, describe(settings) | change)
    with pytest.raises(InputError, match=f"m.safetensors.*{message}"):
        load_model(path)


@pytest.mark.parametrize("kind", ["missing", "empty", "cut", "pickle"])
def test_other_files_are_refused_by_name(tmp_path, kind):
    contents = {"empty": b"", "cut": STORED.read_bytes()[:-9], "pickle": pickle.dumps({"fc.weight": [1.0]})}
    if kind in contents:
        (tmp_path / "model.pt").write_bytes(contents[kind])
    with pytest.raises(InputError, match=r"model\.pt: "):
        load_model(tmp_path / "model.pt")


def test_an_onnx_file_and_a_path_that_cannot_be_examined_are_explained(tmp_path):
    (tmp_path / "m.onnx").touch()
    for name, message in ("m.onnx", "is ONNX already"), ("m" * 300, "File name too long"):
        with pytest.raises(InputError, match=message):
            load_model(tmp_path / name)
