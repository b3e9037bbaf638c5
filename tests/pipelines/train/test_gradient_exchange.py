"""Gradients cross between ranks during the backward pass, in the type that was asked for."""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.overlap import early_share, traffic
from support.training import NOISY, Run, assert_identical, configured, run_all
from svface.pipelines.models.factories import build_backbone
from svface.pipelines.models.settings import ModelSettings
from svface.pipelines.runtime.job import Job
from svface.pipelines.train.engine.deepspeed_engine import Engine
from svface.pipelines.train.engine.gradient_buckets import GradientBuckets
from svface.pipelines.train.settings import TrainSettings


def without_code_generation(graph, inputs, **_):
    """Inductor's autograd, with its one backward pass a graph, and none of its minutes."""
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


@dataclass
class OneStep:
    options: dict

    def __call__(self, job):
        layers = [[nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64)] for _ in range(16)]
        network = nn.Sequential(*(layer for pair in layers for layer in pair))
        engine = Engine(network, TrainSettings(batch=4, precision="float32", **self.options), job)
        with mock.patch("torch._inductor.compile_fx.compile_fx", without_code_generation):
            output = engine(torch.randn(2, 64, 4, 4))
        with traffic(output, network[0].weight) as sent:
            engine.backward(output.square().mean())
        assert engine.step(0.1, bool(engine.clip()))
        return engine.mode, sent, sum(parameter.numel() for parameter in network.parameters())


def test_four_fifths_of_the_bytes_start_before_the_backward_pass_ends():
    cases = [
        {},
        {"reduce_dtype": "float16", "compile": True},
        {"reduce_dtype": "bfloat16", "zero": 1},
        {"reduce_dtype": "float16", "zero": 2, "compile": True},
    ]
    for options, outcome in zip(cases, run_all(2, *map(OneStep, cases)), strict=True):
        mode, sent, weights = outcome.value
        dtype = getattr(torch, options.get("reduce_dtype", "float32"))
        assert mode == ("compiled" if "compile" in options else "eager"), outcome.log
        assert {kind for _, kind in sent} == {dtype}
        assert sent.total() == pytest.approx(weights * dtype.itemsize, rel=0.01)
        assert 0.8 <= early_share(sent) < 1, options


class Sometimes(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Linear(300, 300), nn.Linear(300, 300)

    def forward(self, x):
        return self.sometimes(self.always(x)) if dist.get_rank() else self.always(x)


def step_with_a_layer_that_rank_0_leaves_out(job):
    torch.manual_seed(0)
    network, batches = Sometimes(), torch.randn(job.world_size, 2, 3, 300)
    total = sum(network.always(batches[0]).square().mean((1, 2)))
    total += sum(network.sometimes(network.always(batches[1:])).square().mean((2, 3)).flatten())
    gradients = torch.autograd.grad(total / (2 * job.world_size), list(network.parameters()))
    expected = [weight.detach() - each for weight, each in zip(network.parameters(), gradients, strict=True)]

    settings = TrainSettings(batch=6 * job.world_size, accumulate=2, weight_decay=0, precision="float32")
    engine = Engine(network, settings, job)
    for batch in batches[job.rank]:
        engine.backward(engine(batch).square().mean())
    assert engine.step(1.0, bool(engine.clip()))
    torch.testing.assert_close(list(network.parameters()), expected)


def test_ranks_may_differ_in_the_layers_that_they_use():
    assert run_all(3, step_with_a_layer_that_rank_0_leaves_out)[0].value is None


def test_three_ranks_resume_bit_for_bit_over_several_buckets(faces, tmp_path):
    options = *NOISY, "train.reduce_dtype=float16", "model.dim=1200", "train.steps=4"
    whole, stopped = (configured(faces, tmp_path / name, *options) for name in "ab")
    first, _, last = run_all(3, Run(whole), Run(stopped, stop_at=2), Run(stopped))
    assert first.value.step == last.value.step == 4 and "Resuming" in last.log
    assert_identical(whole.out, stopped.out)


def test_r50_on_64_ranks_sends_87_mb_in_a_few_collectives_and_reads_nothing_back():
    """The meta device raises at any read by the host."""
    device = torch.device("meta")
    with device:
        network = build_backbone(ModelSettings(name="r50"))
        output = network(torch.empty(2, 3, 112, 112))
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    buckets = GradientBuckets(trained, torch.float16, Job(0, 64, device))
    with (
        mock.patch.object(dist, "all_reduce") as all_reduce,
        traffic(output, trained[0]) as sent,
        buckets.collecting(first=True, last=True),
    ):
        output.sum().backward()
    buckets.wait()
    assert round(sent.total() / 1e6) == 87 and early_share(sent) > 0.9
    assert 6 <= all_reduce.call_count <= 12
