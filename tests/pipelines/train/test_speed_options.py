"""Recomputing and compiling change what a step costs, and not what it gives."""

import shutil

import pytest
import torch

from support.training import Run, assert_identical, configured, losses, run_all
from svface.pipelines.backbones.block import recompute_blocks
from svface.pipelines.backbones.registry import build_backbone
from svface.pipelines.backbones.settings import ModelSettings


@pytest.mark.parametrize(("name", "optimizer"), [("mbf", "sgd"), ("vit_t", "adamw")])
def test_recomputing_changes_no_bit(faces, tmp_path, name, optimizer):
    options = f"model.name={name}", "model.side=27", f"train.optimizer={optimizer}", "train.steps=2"
    plain, lean = (
        configured(faces, tmp_path / flag, *options, f"train.recompute={flag}") for flag in ("no", "yes")
    )
    assert all(outcome.value for outcome in run_all(1, Run(plain), Run(lean)))
    assert_identical(plain.out, lean.out)


@pytest.mark.parametrize("name", ["r18", "mbf", "vit_t", "attention56", "attention_irse"])
def test_recomputing_keeps_far_less(name):
    with torch.device("meta"):
        network, images = build_backbone(ModelSettings(name=name)), torch.empty(128, 3, 112, 112)

    def kept():
        storages = set()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: storages.add(t.untyped_storage()), lambda _: None
        ):
            network(images)
        return sum(storage.nbytes() for storage in storages)

    before = kept()
    assert recompute_blocks(network) and kept() < 0.55 * before


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_compiled_network_follows_the_plain_one_and_a_plain_run_resumes_it(faces, tmp_path):
    plain, compiled = (
        configured(faces, tmp_path / "a"),
        configured(faces, tmp_path / "b", "train.compile=true"),
    )
    *_, resumed = run_all(1, Run(plain), Run(compiled, stop_at=6), Run(configured(faces, compiled.out)))
    assert "Resuming from step 6" in resumed.log
    assert losses(compiled.out) == pytest.approx(losses(plain.out), rel=1e-4)
