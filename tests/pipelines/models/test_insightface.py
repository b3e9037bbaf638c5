"""Models to and from insightface's package and arcface_torch."""

import json
import os

import numpy as np
import onnx
import pytest
import torch

from support.arcface import images, named_weights
from support.models import load_model, settled_model
from support.photos import scene
from svface.pipelines.data.photos.images import warped
from svface.pipelines.data.photos.template import similarity
from svface.pipelines.inference.opening import open_embedder
from svface.pipelines.models.factories import build_backbone
from svface.pipelines.models.files import onnx as onnx_export
from svface.pipelines.models.files.onnx import export_model, export_onnx
from svface.pipelines.models.files.weights import save_model
from svface.pipelines.models.settings import ModelSettings
from svface.pipelines.runtime.errors import InputError

# What arcface_torch's own networks (commit 7fadd420) give for these weights and images: three values of each.
THEIRS = {
    "r18": [-0.12439, 0.085019, 0.05021, -0.013005, 0.20011, 0.045672],
    "r34": [0.069866, 0.1072, -0.13303, 0.19531, 0.24548, -0.10507],
    "r50": [0.072453, 0.054415, -0.4209, 0.085466, 0.22469, -0.32147],
    "r100": [-0.34621, -0.40976, -1.0379, -0.69988, 0.0070939, -1.593],
    "r200": [-4.6388, -2.5971, 6.0986, 2.017, -0.62194, 2.7123],
    "mbf": [-0.026702, 0.011354, 0.095974, -0.027183, 0.011308, 0.095545],
    "mbf_large": [-0.011145, 0.049756, 0.072468, -0.011358, 0.05028, 0.072818],
    "vit_t": [0.26845, 0.20662, -0.16242, 0.081561, 0.41956, -0.2928],
    "vit_s": [-0.055975, -0.40837, -0.21348, -0.15256, 0.032878, 0.10165],
    "vit_b": [-0.16244, -0.26636, -0.31163, -0.18256, -0.09672, -0.12427],
}


def their_state(name):
    return named_weights(build_backbone(ModelSettings(name=name, dim=64)))


@pytest.mark.parametrize("name", THEIRS)
def test_a_model_pt_gives_arcface_torchs_outputs(name, tmp_path):
    torch.save(their_state(name), tmp_path / "model.pt")
    network, settings = load_model(tmp_path)
    assert (settings.name, settings.dim) == (name, 64)
    with torch.no_grad():
        np.testing.assert_allclose(network(images())[:, :3].flatten(), THEIRS[name], rtol=2e-4, atol=2e-5)
    (tmp_path / "model.pt").unlink()


def test_a_model_pt_comes_back_as_it_went_in(tmp_path):
    state = their_state("mbf")
    from_ddp = {f"module.{key}": value for key, value in state.items()}
    torch.save(from_ddp, tmp_path / "old.PTH", _use_new_zipfile_serialization=False)
    export_model(tmp_path / "old.PTH", tmp_path / "ours.safetensors")
    export_model(tmp_path / "ours.safetensors", tmp_path / "model.pt")
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), state, rtol=0, atol=0)
    export_model(tmp_path / "ours.safetensors", tmp_path / "model.onnx")
    described = {entry.key: entry.value for entry in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(described["provenance"])["imported"] == "arcface_torch"


@pytest.mark.parametrize(("name", "cause"), [("tiny", "has no tiny"), ("mbf", "it takes 32")])
def test_what_arcface_torch_would_misread_is_not_written(name, cause, tmp_path):
    save_model(*settled_model(name), tmp_path / "ours.safetensors")
    with pytest.raises(InputError, match=cause):
        export_model(tmp_path / "ours.safetensors", tmp_path / "model.pt")
    assert not (tmp_path / "model.pt").exists()


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_other_torch_files_are_refused_and_never_run(tmp_path):
    path = tmp_path / "model.pt"
    for stored, cause in [
        ({"fc.weight": MakesAFolder(tmp_path / "ran")}, "was not run"),
        ({"features.bias": torch.zeros(8)}, "none of arcface_torch's"),
        ([1, 2], "none of arcface_torch's"),
    ]:
        torch.save(stored, path)
        with pytest.raises(InputError, match=cause):
            load_model(path)
    assert not (tmp_path / "ran").exists()
    for size in 200, 0:
        os.truncate(path, size)
        with pytest.raises(InputError, match=r"model\.pt: "):
            load_model(path)


@pytest.mark.parametrize(
    ("name", "look"), [("mbf", {"side": 112}), ("vit_t", {"side": 112}), ("small", {"side": 120, "std": 128})]
)
def test_insightfaces_package_gives_our_embeddings(name, look, tmp_path):
    zoo = pytest.importorskip("insightface.model_zoo")
    from insightface.app.common import Face

    export_onnx(*settled_model(name, **look), path := tmp_path / "model.onnx")
    photo, _, (points,) = scene((80, 80, 1.0))
    crop = warped(photo, similarity(points, look["side"]), look["side"])
    theirs = zoo.get_model(str(path), providers=["CPUExecutionProvider"])
    if look["side"] == 112:
        embedding = theirs.get(photo[..., ::-1].copy(), Face(kps=points))
    else:  # the package aligns to multiples of 112 and 128 only, and knows a file's kind by its side
        assert theirs is None
        theirs = zoo.ArcFaceONNX(str(path))
        with pytest.raises(AssertionError):
            theirs.get(photo, Face(kps=points))
        embedding = theirs.get_feat(crop[..., ::-1].copy())[0]
    assert open_embedder(path, "cpu")([crop], flip=False)[0] @ embedding / np.linalg.norm(embedding) > 0.9999


def test_weights_too_large_for_one_file_go_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "MOST_IN_ONE_FILE", 0)
    assert export_onnx(*settled_model("small"), tmp_path / "large.onnx") < 1e-4
    assert {path.name for path in tmp_path.iterdir()} == {"large.onnx", "large.onnx.data"}
    assert open_embedder(tmp_path / "large.onnx", "cpu").dim == 16
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
