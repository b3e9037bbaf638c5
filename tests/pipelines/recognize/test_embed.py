import subprocess
import sys

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper, save

from support.datasets import encode, picture
from support.models import settled_model
from svface.pipelines.export.onnx import export_onnx
from svface.pipelines.export.weights import save_model
from svface.pipelines.recognize.embed import embed_folder, open_embedder
from svface.pipelines.runtime.errors import InputError

NAMES = [f"José 王/{shot:02}.PNG" for shot in range(35)]  # more than a batch
PIXELS = np.stack([picture(shot) for shot in range(35)])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "faces" / "José 王").mkdir(parents=True)
    for name, image in zip(NAMES, PIXELS, strict=True):
        (tmp_path / "faces" / name).write_bytes(encode(image, "PNG"))
    return tmp_path / "faces"


def flattening_onnx(path, batch="N", own_scaling=False, side=32):
    """A model without svface's metadata whose embedding is its scaled input."""
    nodes = [
        helper.make_node("Sub", ["data", "mean"], ["centred"], name="_minusscalar0" if own_scaling else "a"),
        helper.make_node("Mul", ["centred", "scale"], ["scaled"], name="_mulscalar0" if own_scaling else "b"),
        helper.make_node("Flatten", ["scaled"], ["fc1"]),
    ]
    constants = {"mean": 127.5, "scale": 1 / 127.5} if own_scaling else {"mean": 0, "scale": 1}
    graph = helper.make_graph(
        nodes,
        "foreign",
        [helper.make_tensor_value_info("data", TensorProto.FLOAT, [batch, 3, side, side])],
        [helper.make_tensor_value_info("fc1", TensorProto.FLOAT, [batch, 3072])],
        [numpy_helper.from_array(np.array(value, np.float32), name) for name, value in constants.items()],
    )
    save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), path)
    return path


@pytest.mark.parametrize("flip", [True, False])
@pytest.mark.parametrize(("name", "write"), [("m.safetensors", save_model), ("m.onnx", export_onnx)])
def test_a_folder_is_embedded_with_the_models_own_scaling(tmp_path, folder, name, write, flip):
    backbone, settings = settled_model(mean=90, std=60)
    write(backbone, settings, tmp_path / name)
    embed_folder(tmp_path / name, folder, tmp_path / "out.npz", flip=flip)

    images = (torch.from_numpy(PIXELS).permute(0, 3, 1, 2) - 90.0) / 60
    raw = backbone.eval()(images) + (backbone(images.flip(3)) if flip else 0)
    with np.load(tmp_path / "out.npz", allow_pickle=False) as saved:
        assert saved["paths"].tolist() == NAMES
        assert saved["embeddings"].dtype == np.float32
        np.testing.assert_allclose(
            saved["embeddings"], (raw / raw.norm(dim=1, keepdim=True)).detach(), atol=1e-5
        )


@pytest.mark.parametrize(("batch", "own_scaling"), [("N", False), ("N", True), (1, False), (4, False)])
def test_foreign_onnx_follows_insightfaces_convention(tmp_path, batch, own_scaling):
    embedder = open_embedder(flattening_onnx(tmp_path / "m.onnx", batch, own_scaling), "cpu")
    expected = PIXELS[:6].transpose(0, 3, 1, 2).reshape(6, -1) / 127.5 - 1
    np.testing.assert_allclose(embedder.raw(PIXELS[:6], flip=False), expected, atol=1e-6)


def test_other_onnx_files_are_explained(tmp_path):
    with pytest.raises(InputError, match=r"m\.onnx: takes .*recognition model"):
        open_embedder(flattening_onnx(tmp_path / "m.onnx", side="any"), "cpu")
    (tmp_path / "m.onnx").write_text("<html>404</html>")
    with pytest.raises(InputError, match=r"m\.onnx: cannot be opened"):
        open_embedder(tmp_path / "m.onnx", "cpu")


def test_another_size_is_resized_with_a_notice(tmp_path, folder, caplog):
    (folder / "photo.jpg").write_bytes(encode(picture(0, side=250)))
    assert embed_folder(flattening_onnx(tmp_path / "m.onnx"), folder, tmp_path / "out.npz").images == 36
    assert "1 of 36 images" in caplog.text


def test_every_broken_image_is_named_and_nothing_is_written(tmp_path, folder):
    (folder / "cut.jpg").write_bytes(encode(picture(0))[:400])
    (folder / "empty.jpg").touch()
    with pytest.raises(InputError, match=r"(?s)2 of 37 images.*cut\.jpg.*empty\.jpg"):
        embed_folder(flattening_onnx(tmp_path / "m.onnx"), folder, tmp_path / "out.npz")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["faces", "m.onnx"]


def test_embedding_needs_no_training_library():
    loaded = "bool({'deepspeed', 'nvidia.dali'} & set(sys.modules))"
    code = f"import sys, svface.pipelines.recognize.verify; sys.exit({loaded})"
    subprocess.run([sys.executable, "-c", code], check=True)
