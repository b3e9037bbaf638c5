"""A backbone as other trainers save it."""

import argparse
import logging
import sys
import types
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from support.arcface import named_weights
from svface import open_embedder
from svface.pipelines.models.factories import build_backbone
from svface.pipelines.models.files.onnx import export_model
from svface.pipelines.models.files.torch_files import find_backbone
from svface.pipelines.models.files.weights import Stored, read_model
from svface.pipelines.models.preprocessing import Overrides, Preprocessing
from svface.pipelines.models.settings import ModelSettings
from svface.pipelines.recognize.config import FaceConfig
from svface.pipelines.recognize.fine_tuning import read_backbone
from svface.pipelines.runtime.errors import InputError

HEAD = torch.zeros(10, 64)


@pytest.fixture(scope="module")
def state():
    return dict(named_weights(build_backbone(ModelSettings(name="mbf", dim=64))))


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def doubled(state):
    return {key: 2 * value for key, value in state.items()}


WAYS = {
    "compiled.pt": (lambda s: under("module._orig_mod.", s), []),
    "compiled_in_parts.pt": (
        lambda s: {k.replace("layers.0.", "layers.0._orig_mod."): v for k, v in s.items()},
        [],
    ),
    "lightning.CKPT": (
        lambda s: {"epoch": 3, "state_dict": {**under("model.", s), "head.kernel": HEAD}},
        ["state_dict.head"],
    ),
    "wrapped.pth": (lambda s: {"model": s, "optimizer": {"state": {0: {"momentum_buffer": HEAD}}}}, []),
    "with_head.pth": (lambda s: {**s, "weight": HEAD}, ["weight"]),
    "averaged.pt": (lambda s: {"state_dict_ema": doubled(s), "state_dict": s}, ["state_dict_ema"]),
    "cvlface.safetensors": (lambda s: under("net.", s), []),
}


@pytest.mark.parametrize("name", WAYS)
def test_the_backbone_is_found_and_the_rest_is_named(state, name, tmp_path):
    saved, unused = WAYS[name]
    (safetensors.torch.save_file if name.endswith("tensors") else torch.save)(saved(state), tmp_path / name)
    stored = read_model(tmp_path / name)
    assert (stored.settings.name, stored.settings.dim, stored.unused) == ("mbf", 64, unused)
    torch.testing.assert_close(stored.state, state, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "is_zip"), [("last.ckpt", True), ("checkpoint.pth.tar", False)])
def test_a_trainers_bookkeeping_is_passed_over_without_importing_it(
    state, tmp_path, monkeypatch, name, is_zip
):
    module = types.ModuleType("pytorch_lightning")
    for kind, base in ("AttributeDict", dict), ("ModelCheckpoint", object):
        setattr(module, kind, type(kind, (base,), {"__module__": module.__name__}))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        kept = {
            "hyper_parameters": module.AttributeDict(lr=0.1, args=argparse.Namespace(out=Path("runs"))),
            "callbacks": {module.ModelCheckpoint: {"best": np.float64(0.99), "all": np.arange(3)}},
            "history": defaultdict(list, loss=[1.0]),
        }
        torch.save(
            {**kept, "state_dict": under("model.", state)},
            tmp_path / name,
            _use_new_zipfile_serialization=is_zip,
        )
    torch.testing.assert_close(read_model(tmp_path / name).state, state, rtol=0, atol=0)
    assert module.__name__ not in sys.modules


class Writes:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.quick
def test_a_refusal_names_the_true_cause_and_nothing_is_run(state, tmp_path):
    path, loop = tmp_path / "model.ckpt", {}
    loop["again"] = loop
    for stored, cause in [
        (
            {"state_dict": state, "hook": Writes(tmp_path / "ran")},
            r"more than tensors \(.*open\), and was not run",
        ),
        (torch.nn.Linear(2, 2), r"more than tensors \(torch\.nn\.modules\.linear\.Linear\)"),
        ({"student": state, "teacher": doubled(state)}, r"different networks under student\. and teacher\."),
        ({"state_dict": {"model.input_layer.0.weight": HEAD}}, "an IR network other than"),
        ({**state, "layers.0.gate.weight": HEAD}, "none of arcface_torch's"),
        (loop, "It has no tensors"),
    ]:
        torch.save(stored, path)
        with pytest.raises(InputError, match=cause):
            read_model(path)
    torch.save({"hook": Writes(tmp_path / "ran")}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match="was not run"):
        read_model(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("prefix", "bgr"), [("model.", True), ("net.", False)], ids=["AdaFace", "CVLface"])
def test_an_ir_network_gets_its_trainers_channel_order(prefix, bgr):
    with torch.device("meta"):
        state = build_backbone(ModelSettings(name="ir50")).state_dict()
    settings = find_backbone(
        {"state_dict": {**under(prefix, state), "head.kernel": HEAD}}, Path("x")
    ).settings
    assert (settings.name, settings.dim, settings.bgr) == ("ir50", 512, bgr)


def test_magface_gets_its_scaling_and_a_bare_ir_network_a_question():
    def stored(name, prefix):
        with torch.device("meta"):
            found = find_backbone(
                under(prefix, build_backbone(ModelSettings(name=name)).state_dict()), Path()
            )
        return Stored(Path("theirs.pth"), found.state, found.settings, "", found.trainer)

    for prefix in "module.features.", "features.module.":
        assert stored("r18", prefix).settled(Overrides()).settings.preprocessing == Preprocessing(
            0, 255, True
        )
    assert stored("r18", "module.").settled(Overrides()).settings.preprocessing == Preprocessing()
    with pytest.raises(InputError, match=r"TFace.*--rgb or --bgr"):
        stored("ir18", "").settled(Overrides())
    assert stored("ir18", "").settled(Overrides(bgr=False)).settings.preprocessing == Preprocessing()


@pytest.mark.parametrize(("given", "is_guess"), [(Overrides(), True), (Overrides(127.5, 127.5), False)])
def test_an_export_passes_a_guess_on_as_a_guess(state, tmp_path, caplog, given, is_guess):
    torch.save(state, tmp_path / "model.pt")
    export_model(tmp_path / "model.pt", tmp_path / "first.safetensors", given)
    export_model(tmp_path / "first.safetensors", tmp_path / "second.onnx")
    caplog.clear()
    open_embedder(tmp_path / "second.onnx", "cpu")
    assert ("does not state its preprocessing" in caplog.text) == is_guess


def test_a_deeper_network_does_not_pass_for_a_shallower_one():
    with torch.device("meta"):
        deeper = build_backbone(ModelSettings(name="r34")).state_dict()
    assert find_backbone({**deeper, "weight": HEAD}, Path("model.pt")).settings.name == "r34"


def test_export_writes_down_the_preprocessing_that_it_is_told(state, tmp_path, caplog):
    torch.save({**state, "weight": HEAD}, tmp_path / "model.pt")
    with caplog.at_level(logging.INFO):
        export_model(
            tmp_path / "model.pt", tmp_path / "ours.safetensors", Overrides.parse("1,2,3", None, True)
        )
    assert read_model(tmp_path / "ours.safetensors").settings.preprocessing == Preprocessing(
        (1, 2, 3), 127.5, True
    )
    assert (
        "left out weight" in caplog.text and "it is given BGR, (x - [R 1, G 2, B 3]) / 127.5" in caplog.text
    )
    with pytest.raises(InputError, match="it takes 112 as BGR"):
        export_model(tmp_path / "ours.safetensors", tmp_path / "back.pt")


def test_fine_tuning_takes_the_configs_preprocessing_only_where_the_file_has_none(state, tmp_path):
    def start_from(name):
        model = {"name": "mbf", "dim": 64, "bgr": True, "std": [1, 2, 3]}
        return read_backbone(
            FaceConfig(out="-", data={"train": "-"}, model=model, init={"model": tmp_path / name})
        )

    torch.save(state, tmp_path / "model.pt")
    assert start_from("model.pt").settings.preprocessing == Preprocessing(127.5, (1, 2, 3), True)
    export_model(tmp_path / "model.pt", tmp_path / "ours.safetensors")
    with pytest.raises(InputError, match=r"Set model\.std=127\.5 model\.bgr=False\."):
        start_from("ours.safetensors")

    (tmp_path / "m.onnx").touch()
    with pytest.raises(InputError, match=r"init\.model: .*is ONNX, which cannot be trained"):
        start_from("m.onnx")
    torch.save({"weight": HEAD}, tmp_path / "other.pt")
    with pytest.raises(InputError, match=r"init\.model: .*trains and exports no other trainer's networks"):
        start_from("other.pt")


def test_magfaces_network_keeps_the_epsilon_of_its_batch_norms():
    theirs, ours = (build_backbone(ModelSettings(name="r18", dim=8)).eval() for _ in range(2))
    for layer in theirs.modules():
        if hasattr(layer, "running_var"):
            layer.eps = 2e-5
    theirs.features.running_var[::2] = 1e-5  # as weight decay leaves some channels
    ours.load_state_dict(find_backbone(under("module.features.", theirs.state_dict()), Path()).state)
    crop = torch.rand(1, 3, 112, 112)
    with torch.no_grad():
        torch.testing.assert_close(ours(crop), theirs(crop), rtol=1e-3, atol=1e-3)
