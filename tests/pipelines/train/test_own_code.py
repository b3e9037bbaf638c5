"""Runs with a network or a margin that svface does not have."""

import os
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import svface
from support import networks
from support.datasets import picture
from support.processes import run
from support.training import BASE, Run, assert_identical, configured, losses, run_all, tensors
from svface.pipelines.models.backbones.block import blocks_of
from svface.pipelines.models.backbones.timm_network import load_pretrained
from svface.pipelines.models.factories import build_backbone
from svface.pipelines.models.settings import ModelSettings
from svface.pipelines.recognize.loss import build_loss
from svface.pipelines.runtime.errors import InputError, Stopped

OWN = "model.name=support.networks:plain", "model.options.width=6", "model.dropout=0.2"
QUIRKY = ("model.name=support.networks:Quirky",)
TIMM = "model.name=timm:resnet10t", "model.side=32", "model.options.drop_path_rate=0.1"
MARGIN = "loss.margin=support.margins:ByNorm", "loss.options.m=0.2", "model.name=mbf"


@pytest.mark.parametrize("keys", [OWN, QUIRKY, TIMM, MARGIN], ids=["factory", "quirky", "timm", "margin"])
def test_a_run_resumes_and_recomputes_to_the_same_bits(faces, pairs, tmp_path, keys):
    def config(name, *more):
        return configured(faces, tmp_path / name, *keys, f"data.val={pairs}", "train.steps=6", *more)

    whole, stopped, resumed = run_all(
        2, Run(config("whole")), Run(config("cut"), stop_at=3), Run(config("cut", "train.recompute=true"))
    )
    stopped.error(Stopped)
    assert whole.value.val == resumed.value.val and "dev" in whole.value.val
    assert "recompute" not in resumed.log and ("slower NCHW" in whole.log) == (keys == QUIRKY)
    assert_identical(tmp_path / "whole", tmp_path / "cut")
    if keys == MARGIN:
        assert tensors(tmp_path / "cut")["shared/margin/batches"] == 6


def test_a_frozen_batch_norm_keeps_its_statistics_unless_the_run_began_without_that(faces, tmp_path):
    keys = "model.name=support.networks:frozen_stem", "train.steps=3"
    new, moving = configured(faces, tmp_path / "new", *keys), configured(faces, tmp_path / "moving", *keys)
    asked = configured(faces, moving.out, *keys, "train.freeze_batch_norm=false")
    run_all(1, Run(new), Run(asked, stop_at=1), Run(moving))
    for config, counts in (new, [0, 0, 3]), (moving, [3, 3, 3]):
        saved = tensors(config.out)
        for layer, count in zip(("0.0.1", "0.0.3", "0.1.1"), counts, strict=True):
            assert saved[f"backbone/{layer}.num_batches_tracked"] == count
            assert saved[f"backbone/{layer}.running_mean"].any() == (count > 0)
    assert new.settled({"train": {"lr": 0.1}}).train.freeze_batch_norm is False  # a config of 0.1.0


def test_a_function_gets_its_options_and_equals_the_built_in_margin(faces, tmp_path):
    own = "loss.margin=support.margins:shifted", "loss.options.by=0.35"
    run_all(1, Run(configured(faces, tmp_path / "own", *own)), Run(configured(faces, tmp_path / "am")))
    assert losses(tmp_path / "own") == losses(tmp_path / "am")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (["loss.margin=support.margins:random_on_each_rank"], "torch.Generator"),
        (["loss.margin=support.margins:shifted", "loss.options.size=1"], "loss.options"),
        (["loss.margin=support.margins:Absent"], "has no attribute 'Absent'"),
        (["loss.margin=absent_module:margin"], "no module absent_module"),
        (["loss.margin=cosine"], "package.module:name"),
        (["loss.options.m=1"], "built-in margin am takes none"),
        (["model.name=support.networks:wrong_dimension"], r"gives shape \[2, 9\]"),
        (["model.name=support.networks:wrong_side"], r"fails on a batch of shape \[2, 3, 16, 16\]"),
        (["model.name=support.networks:without_keywords"], "dim, side, dropout"),
        (["model.name=support.networks:no_module"], "returns a function"),
        ([*QUIRKY, "model.options.gives_pair=true"], "a tuple for 2 images in training mode"),
        (["model.name=timm:resnet18x"], "Did you mean timm:resnet18"),
        (["model.name=timm:hf-hub:some/one"], "has no network"),
        (["model.name=timm:resnet18", "model.options.checkpoint_path=x.pt"], "does not pass"),
        (["model.options.pretrained=true"], "Set init.model"),
    ],
)
def test_a_mistake_is_named_before_the_run(keys, said):
    with pytest.raises(InputError, match=said):
        config = configured("data", "out", *keys)
        build_loss(config.loss, 10)
        build_backbone(config.model)


@pytest.mark.quick
def test_blocks_are_found_from_the_structure():
    network = networks.plain(8, 16, 0)
    assert blocks_of(network) == list(network[0])


def test_a_model_file_imports_nothing_unless_the_user_asks(faces, tmp_path):
    code = "open('imported', 'w').close()\nfrom support.networks import plain\n"
    (tmp_path / "ours.py").write_text(code)
    train = [
        "svface",
        "train",
        BASE,
        f"data.train={faces}",
        "out=run",
        "model.name=ours:plain",
        "train.steps=2",
    ]
    assert (done := run(train, tmp_path)).returncode == 0, done.stderr
    (tmp_path / "imported").unlink()

    refused = run(["svface", "export", "run", "again.onnx"], tmp_path)
    assert refused.returncode == 2 and "run/model.onnx" in refused.stderr
    by_onnx = svface.Recognizer(tmp_path / "run/model.onnx", aligned=True).embed(picture(0, side=16))
    assert not (tmp_path / "imported").exists()

    done = run(["svface", "export", "run", "again.onnx"], tmp_path, SVFACE_ALLOW_IMPORT="ours:plain")
    assert done.returncode == 0, done.stderr
    again = svface.Recognizer(tmp_path / "again.onnx", aligned=True).embed(picture(0, side=16))
    np.testing.assert_allclose(again, by_onnx, atol=1e-6)


def test_trying_a_network_leaves_no_trace():
    torch.manual_seed(0)
    built = build_backbone(ModelSettings(name="support.networks:plain", dropout=0.5))
    after = torch.get_rng_state()
    torch.manual_seed(0)
    plain = networks.plain(512, 112, 0.5).eval()
    plain(torch.zeros(1, 3, 112, 112))
    torch.testing.assert_close(built.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(after, torch.get_rng_state())


def test_a_registered_network_is_exported_after_an_early_stop(faces, tmp_path):
    code = f"""
import svface
from support.networks import Quirky

def stop(event):
    raise svface.Stopped("A plateau.")

svface.register_backbone("mine", Quirky)
keys = {{"data.train": {str(faces)!r}, "model.name": "mine"}}
for out, more in ("run", {{}}), ("uneven", {{"model.options.pools_unevenly": True}}):
    try:
        svface.train({str(BASE)!r}, keys | more | {{"out": out}}, callback=stop)
    except svface.Stopped as stopped:
        assert "A plateau." in str(stopped) and "saved at step" in str(stopped)
assert svface.export("run", "early.onnx").max_error < 1e-4
"""
    done = run([sys.executable, "-c", code], tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "early.onnx").exists() and done.stderr.count("end of this run will fail") == 1


def test_a_timm_run_exports_and_fine_tunes(faces, tmp_path):
    keys = [f"data.train={faces}", *TIMM, "train.steps=2"]
    for words in ["out=run"], ["out=next", "init.model=run", "init.freeze=2"]:
        assert (done := run(["svface", "train", BASE, *keys, *words], tmp_path)).returncode == 0, done.stderr
    models = "run/model.onnx", "run/model.safetensors", "next/model.onnx"
    first, *others = (svface.Recognizer(tmp_path / name, aligned=True).embed(picture(0)) for name in models)
    np.testing.assert_allclose(others, [first] * 2, atol=1e-4)


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="downloads timm's resnet18")
def test_pretrained_weights_see_the_input_that_timm_gives_them():
    import timm
    from huggingface_hub import errors, hf_hub_download

    try:
        published = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        pytest.skip(f"needs the Hugging Face hub ({type(error).__name__})")
    network = build_backbone(
        ModelSettings(name="timm:resnet18.a1_in1k", bgr=True, options={"pretrained": True})
    )
    assert not torch.equal(network.trunk.conv1.weight, published["conv1.weight"])
    load_pretrained(network)
    network.embedding = torch.nn.Identity()

    theirs = timm.create_model("resnet18", num_classes=0).eval()
    theirs.load_state_dict(published, strict=False)
    rgb = torch.from_numpy(picture(0, side=112)).permute(2, 0, 1)[None].float()
    mean, std = torch.tensor([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)])[:, :, None, None]
    found, expected = network.eval()((rgb.flip(1) - 127.5) / 127.5), theirs((rgb / 255 - mean) / std)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
