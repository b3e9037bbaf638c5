"""The network behind every embedding: its input, its precision and its device."""

import numpy as np
import onnxruntime
import pytest
import torch

from support.datasets import picture
from support.models import settled_model
from svface.pipelines.inference.embedder import Embedder, torch_embedder
from svface.pipelines.inference.opening import open_embedder
from svface.pipelines.models.files import session
from svface.pipelines.models.files.onnx import export_onnx
from svface.pipelines.models.files.weights import save_model
from svface.pipelines.runtime.errors import InputError

CROPS = np.stack([picture(person) for person in range(6)])
LOOK = {"mean": (120, 110, 100), "std": (50, 60, 70), "bgr": True}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CPU, GPU = torch.device("cpu"), torch.device("cuda")


def plain_embeddings(backbone):
    red, green, blue = torch.from_numpy(CROPS).float().unbind(3)
    images = torch.stack([(blue - 100) / 70, (green - 110) / 60, (red - 120) / 50], 1)
    return (backbone.eval()(images) + backbone(images.flip(3))).detach().numpy()


@pytest.mark.parametrize(("name", "write"), [("m.safetensors", save_model), ("m.onnx", export_onnx)])
def test_a_file_keeps_its_preprocessing_for_each_channel(tmp_path, name, write, caplog):
    backbone, settings = settled_model(**LOOK)
    write(backbone, settings, tmp_path / name)
    raw = open_embedder(str(tmp_path / name), "cpu").raw(CROPS)
    np.testing.assert_allclose(raw, plain_embeddings(backbone), atol=1e-4)
    assert not caplog.text
    assert not open_embedder(tmp_path / name, "cpu", bgr=False).bgr
    assert "says that it takes BGR" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["mbf", "vit_t"])
def test_each_precision_is_as_near_as_its_type_allows(name, precision, device):
    backbone, settings = settled_model(name, **LOOK)
    expected, types = plain_embeddings(backbone), set()
    next(m for m in backbone.modules() if isinstance(m, torch.nn.Conv2d)).register_forward_hook(
        lambda _, __, output: types.add(output.dtype)
    )
    raw = torch_embedder(backbone, settings, torch.device(device), precision).raw(CROPS)
    assert raw.dtype == np.float32 and types == {getattr(torch, precision)}
    # Fifty untrained layers pass each one's rounding on, and add their own.
    allowed = max(50 * torch.finfo(getattr(torch, precision)).eps, 1e-4)
    assert (np.linalg.norm(raw - expected, axis=1) < allowed * np.linalg.norm(expected, axis=1)).all()


def test_an_overflow_in_float16_is_blamed_on_it():
    backbone, settings = settled_model(std=1e-4)
    embedder = torch_embedder(backbone, settings, CPU, "float16")
    with pytest.raises(InputError, match=r"of a is zero or not finite.*too large for float16"):
        embedder.checked(embedder.raw(CROPS[:1]), ["a"])


def test_a_precision_that_is_unknown_or_of_no_use_is_pointed_out(tmp_path, caplog):
    export_onnx(*settled_model(), path := tmp_path / "m.onnx")
    assert open_embedder(path, "cpu", precision="float16").precision == "float32"
    assert "--precision has no effect" in caplog.text
    with pytest.raises(InputError, match="'half' will not do"):
        open_embedder(path, "cpu", precision="half")


def test_the_next_batch_is_started_before_the_last_is_awaited():
    events = []

    class Recording(Embedder):
        def _start(self, pixels, flip):
            events.append(f"start {pixels}")
            return lambda: events.append(f"wait {pixels}")

    list(Recording(None, 2, 32, 0, 1).stream(range(3), flip=True))
    assert events == ["start 0", "start 1", "wait 0", "start 2", "wait 1", "wait 2"]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_gpu_is_not_awaited_when_a_batch_is_started(precision):
    embedder = torch_embedder(*settled_model("mbf", **LOOK), GPU, precision)
    batches = [np.roll(CROPS, shift, 0) for shift in range(6)]
    expected = [embedder.raw(pixels) for pixels in batches]
    torch.cuda.set_sync_debug_mode("error")
    try:
        pending = [embedder._start(pixels, True) for pixels in batches]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    np.testing.assert_allclose([finish() for finish in pending], expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize(
    ("installed", "cause"), [([], "has no CUDA"), ([session.CUDA], "cannot load its CUDA")]
)
def test_a_gpu_that_onnxruntime_cannot_use_is_pointed_out(tmp_path, monkeypatch, caplog, installed, cause):
    if session.CUDA in onnxruntime.get_available_providers():
        pytest.skip("needs an onnxruntime without CUDA")
    export_onnx(*settled_model(), path := tmp_path / "m.onnx")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [*installed, "CPUExecutionProvider"])
    assert open_embedder(path, "cpu").dim == 16 and not caplog.text
    assert open_embedder(path, "cuda").dim == 16
    assert "m.onnx runs on the CPU although there is a GPU" in caplog.text and cause in caplog.text


@pytest.mark.parametrize(
    "crops", [CROPS / 255, CROPS.transpose(0, 3, 1, 2), CROPS[..., 0], torch.from_numpy(CROPS)]
)
def test_crops_of_another_scale_layout_or_type_are_refused(crops):
    embedder = torch_embedder(*settled_model(), CPU)
    with pytest.raises(InputError, match=r"photo 0: .* Give .*(uint8|RGB array)"):
        embedder(crops)
    np.testing.assert_allclose(embedder(CROPS[0]), embedder(CROPS)[:1], atol=1e-5)
