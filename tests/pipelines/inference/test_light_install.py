"""Recognition from ONNX files without torch. scripts/install-check does it in a real environment."""

import json

import numpy as np
import pytest

from support.light_install import light_svface
from support.models import settled_model
from support.photos import portraits
from svface import Recognizer
from svface.pipelines.models.files.onnx import export_onnx
from svface.pipelines.models.files.weights import save_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("light")
    portraits(folder / "photos", ["a", "b"])
    export_onnx(*settled_model(side=112), folder / "model.onnx")
    save_model(*settled_model(side=112), folder / "model.safetensors")
    return folder


@pytest.mark.quick
def test_the_commands_give_what_torch_does(folder):
    def result(*words):
        done = light_svface(folder, *words, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    expected = Recognizer(folder / "model.safetensors").embed(sorted(folder.glob("photos/*/*")))
    assert len(result("detect", "photos/a/0.jpg")["faces"]) == 1
    assert result("embed", "model.onnx", "photos", "out.npz")["images"] == 4
    np.testing.assert_allclose(np.load(folder / "out.npz")["embeddings"], expected, atol=1e-4)
    cosine = result("compare", "model.onnx", "photos/a/0.jpg", "photos/b/0.jpg")["cosine"]
    assert cosine == pytest.approx(expected[0] @ expected[2], abs=1e-4)


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("embed model.safetensors photos x.npz", "without --no-deps"),
        ("export model.safetensors x.onnx", "without --no-deps"),
        ("train smoke data.train=photos out=x", "without --no-deps"),
        ("align photos x --nproc 2", "without --no-deps"),
        ("embed missing.onnx photos x.npz", "missing.onnx: no such file"),
        ("embed hf://some/one/model.onnx photos x.npz", "pip install huggingface_hub"),
    ],
)
def test_what_needs_more_says_what_to_install(folder, command, said):
    done = light_svface(folder, *command.split())
    assert done.returncode == 2 and said in done.stderr and "Traceback" not in done.stderr
    assert not list(folder.glob("x*"))
