"""Ranks, ZeRO, accumulation and precision change how a step is computed, and not its result."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import partial_fc
from support.training import Run, assert_equals_plain_torch, configured, losses, plain_torch, run_all, tensors
from svface.pipelines.train.engine.deepspeed_engine import Engine
from svface.pipelines.train.settings import TrainSettings

RECIPES = {
    "sgd": [],
    "accumulated and clipped": ["train.accumulate=2", "train.clip=0.5"],
    "adamw": ["train.optimizer=adamw", "train.lr=1e-3"],
    "no momentum": ["train.momentum=0"],
    "bfloat16": ["train.precision=bfloat16", "train.steps=3"],
}
ZERO = 0, 1, 2


@pytest.fixture(scope="module", params=[1, 2, 3])
def trained(request, faces, tmp_path_factory):
    configs = {
        (name, zero): configured(faces, tmp_path_factory.mktemp("run"), f"train.zero={zero}", *overrides)
        for name, overrides in RECIPES.items()
        for zero in ZERO
    }
    assert all(outcome.value for outcome in run_all(request.param, *map(Run, configs.values())))
    return configs


def test_every_recipe_equals_a_plain_torch_loop(trained):
    for (name, _), config in trained.items():
        if name != "bfloat16":
            assert_equals_plain_torch(config)


def test_bfloat16_stays_near_float32_and_is_the_same_under_every_zero_stage(trained):
    first, *others = (trained["bfloat16", zero] for zero in ZERO)
    exact, _ = plain_torch(first)
    assert losses(first.out) == pytest.approx(exact, rel=0.03)  # a product keeps 8 bits, a logit 16 times it
    assert losses(first.out) != pytest.approx(exact, rel=1e-5)
    assert {value.dtype for value in tensors(first.out).values()} == {torch.float32, torch.int64}
    for config in others:
        torch.testing.assert_close(tensors(config.out), tensors(first.out), rtol=1e-4, atol=1e-5)


def test_the_clipping_recipe_does_clip(faces):
    free, clipped = (plain_torch(configured(faces, "-", f"train.clip={clip}"))[0] for clip in (0, 0.5))
    assert clipped != pytest.approx(free, rel=0.01)


def output_types(job):
    settings = [TrainSettings(batch=2, precision=name) for name in ("float32", "bfloat16")]
    return [Engine(torch.nn.Linear(2, 2), each, job)(torch.ones(2, 2)).dtype for each in settings]


def timeouts(job):
    dist.set_timeout(timedelta(hours=7))
    group = Engine(torch.nn.Linear(2, 2), TrainSettings(batch=2), job)._engine.data_parallel_group
    return group._get_backend(job.device).options._timeout


def test_deepspeeds_group_waits_as_long_as_the_jobs():
    assert run_all(2, timeouts)[0].value == timedelta(hours=7)


def wrap_the_head(job):
    with pytest.raises(RuntimeError, match="DeepSpeed would overwrite PartialFC's shards"):
        Engine(torch.nn.Sequential(partial_fc.PartialFC(10, 4)), TrainSettings(), job)


def test_the_backbone_follows_the_precision_and_deepspeed_refuses_the_head():
    types, _ = run_all(2, output_types, wrap_the_head)
    assert types.value == [torch.float32, torch.bfloat16]
