"""Recomputing, the layout and compiling change what a step costs, and not what it gives."""

import os
import shutil
from functools import partial
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from support.training import NOISY, Run, assert_identical, configured, losses, run_all, tensors
from svface.pipelines.models.backbones.block import recompute_blocks
from svface.pipelines.models.factories import build_backbone
from svface.pipelines.models.settings import ModelSettings
from svface.pipelines.runtime.job import Job
from svface.pipelines.train.engine.deepspeed_engine import Engine
from svface.pipelines.train.engine.forward_pass import ForwardPass, modes
from svface.pipelines.train.settings import TrainSettings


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


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_either_layout_resumes_the_other(faces, tmp_path, optimizer):
    """A fused optimiser pairs weights, gradients and moments by their place in memory."""
    plain, first, second = (
        configured(faces, tmp_path / out, f"train.optimizer={optimizer}", f"train.channels_last={flag}")
        for out, flag in [("a", "no"), ("b", "yes"), ("b", "no")]
    )
    assert run_all(1, Run(plain), Run(first, stop_at=3), Run(second, stop_at=3), Run(first))[-1].value
    torch.testing.assert_close(tensors(first.out), tensors(plain.out), rtol=1e-3, atol=1e-4)


class CountedCompilations(Run):
    def __call__(self, job):
        super().__call__(job)
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_network_is_compiled_once_and_follows_the_plain_one(faces, tmp_path):
    plain = configured(faces, tmp_path / "a")
    options = "train.compile=true", "checkpoint.every=2", "log.validate_every=2"
    whole, interrupted = (configured(faces, tmp_path / name, *options) for name in "bc")
    _, counted, _, resumed = run_all(
        1, Run(plain), CountedCompilations(whole), Run(interrupted, 6), Run(interrupted)
    )
    assert counted.value == 1 and "failed" not in counted.log and "Resuming from step 6" in resumed.log
    assert losses(whole.out) == pytest.approx(losses(plain.out), rel=1e-4)
    assert_identical(whole.out, interrupted.out)


def fail_in_backward_on_rank_1(graph, inputs, **_):
    def run(*arguments):
        outputs = graph(*arguments)
        if torch.distributed.get_rank():
            outputs[0].register_hook(mock.Mock(side_effect=RuntimeError("Python.h: No such file")))
        return outputs

    return run


class CannotBuild(Run):
    def __call__(self, job):
        with mock.patch("torch._inductor.compile_fx.compile_fx", fail_in_backward_on_rank_1):
            return super().__call__(job)


def test_where_one_rank_cannot_build_all_warn_and_train_as_if_never_asked(faces, tmp_path):
    plain, asked = (
        configured(faces, tmp_path / flag, *NOISY, "train.steps=3", f"train.compile={flag}")
        for flag in ("no", "yes")
    )
    _, fallen = run_all(2, Run(plain), CannotBuild(asked))
    assert (
        "train.compile: failed on rank 1: Python.h: No such file. Training continues uncompiled" in fallen.log
    )
    assert_identical(plain.out, asked.out)


def compile_while_frozen(job):
    network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    engine, graphs = Engine(network, TrainSettings(batch=2, compile=True), job), []
    with mock.patch(
        "torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graphs.append(0) or graph
    ):
        for frozen in True, False:
            engine.freeze(frozen)
            engine(torch.randn(2, 2))
            assert (len(graphs), network.training, network[1].num_batches_tracked) == (
                1,
                not frozen,
                not frozen,
            )


def test_a_frozen_network_is_compiled_at_once_and_stays_frozen():
    assert run_all(1, compile_while_frozen)[0].value is None


def change_the_side(job):
    """Compiling fails at a side of 7. It returns each step's mode, and each compilation's side and timing."""
    nn, compiled, seen = torch.nn, [], []
    network = nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.AdaptiveAvgPool2d(1))
    engine = Engine(network, TrainSettings(batch=4, compile=True, precision="float32"), job)

    def compile_fx(graph, inputs, **_):
        compiled.append((side, job.pulse.is_timed))
        assert side != 7 or job.rank == 0, "No space left on device"
        return graph

    with mock.patch("torch._inductor.compile_fx.compile_fx", compile_fx), job.pulse.timed():
        for side in 4, 4, 5, 6, 4, 7, 7, 8, 5:
            engine.backward(engine(torch.randn(2, 3, side, side)).sum())
            assert engine.step(0.1, engine.clip())
            seen.append(engine.mode)
    assert network[1].num_batches_tracked == len(seen)  # no rehearsal has left a trace
    return seen, compiled


def test_each_new_shape_is_rehearsed_once_off_the_watchdogs_clock_and_falls_back_on_all_ranks():
    (outcome,) = run_all(2, change_the_side)
    for seen, compiled in outcome.results:
        assert seen == ["compiled"] * 5 + ["eager"] * 3 + ["compiled"]
        assert compiled == [(side, False) for side in (4, 5, 6, 7)]
    assert outcome.log.count("failed on rank 1: No space left on device") == 1


@mock.patch.object(ForwardPass, "_piece_bytes", lambda _: 1024)  # as on several ranks
def start_twice_in_pieces(cache_folder, job):
    """Bare products need no C++ compiler. It returns the hits and misses of AOTAutograd's cache."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"], counts = str(cache_folder), []
    for _ in range(2):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        network = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(3)))
        forward = ForwardPass(network, TrainSettings(compile=True, precision="float32"), job)
        images, weights = torch.randn(8, 256), list(network.parameters())
        found, expected = (torch.autograd.grad(run(images).sum(), weights) for run in (forward, network))
        torch.testing.assert_close(found, expected)
        cache = torch._dynamo.utils.counters["aot_autograd"]
        counts.append((forward.mode, cache["autograd_cache_hit"], cache["autograd_cache_miss"]))
    return counts


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_network_in_pieces_is_not_traced_again_at_the_next_start(tmp_path):
    (outcome,) = run_all(1, partial(start_twice_in_pieces, tmp_path))
    assert outcome.value == [("compiled", 0, 3), ("compiled", 3, 0)], outcome.log


@pytest.mark.parametrize("name", ["r18", "mbf", "vit_t"])
def test_a_network_is_one_graph(name):
    with torch.device("meta"):
        network, images = build_backbone(ModelSettings(name=name, dropout=0.1)), torch.empty(2, 3, 112, 112)
    if name == "r18":
        recompute_blocks(network)
    assert torch.compile(network, backend="eager", fullgraph=True, dynamic=False)(images).shape == (2, 512)


@pytest.mark.parametrize(
    ("options", "device", "first"),
    [
        ({"compile": True, "batch": 512}, "cuda", "cuda graphs"),
        ({"compile": True, "batch": 1024}, "cuda", "compiled"),
        ({"compile": True, "batch": 1024, "accumulate": 2}, "cuda", "cuda graphs"),
        ({"compile": True, "batch": 512, "cuda_graphs": False}, "cuda", "compiled"),
        ({"compile": True, "batch": 512, "zero": 1}, "cuda", "compiled"),
        ({"batch": 512}, "cuda", "eager"),
        ({"batch": 1024, "cuda_graphs": True}, "cuda", "cuda graphs"),
        ({"batch": 512, "cuda_graphs": True}, "cpu", "eager"),
    ],
)
def test_cuda_graphs_are_for_small_batches_on_a_gpu(options, device, first):
    assert modes(TrainSettings(**options), Job(0, 8, torch.device(device)))[0] == first


class Convolutions(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operands = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (torch.ops.aten.convolution, torch.ops.aten.conv2d):
            self.operands += args[:2]
        return function(*args, **(kwargs or {}))


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a torch with CUDA's operations")
def test_on_a_t4_every_convolution_gets_float16_with_channels_last(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        network = build_backbone(ModelSettings(name="r18"))
        forward = ForwardPass(network, TrainSettings(), Job(device=torch.device("cuda")))
        for module in network.modules():
            if isinstance(module, torch.nn.Conv2d):
                module.weight = torch.nn.Parameter(module.weight.to(memory_format=forward.layout))
        with Convolutions() as seen:
            forward(torch.empty(2, 112, 112, 3).permute(0, 3, 1, 2))
    assert len(seen.operands) == 2 * 21
    assert all(x.dtype == torch.float16 and x.stride(1) == 1 for x in seen.operands)
