"""The engine on a GPU, in each precision and mode, beside plain torch in float64 on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from svface.pipelines.runtime.job import Job
from svface.pipelines.train.engine.deepspeed_engine import Engine, own_process_group
from svface.pipelines.train.engine.forward_pass import ForwardPass
from svface.pipelines.train.settings import TrainSettings

pytestmark = pytest.mark.gpu

DEVICE = "cuda:0"
MODES = {
    "eager": {},
    "compiled": {"compile": True, "cuda_graphs": False},
    "cuda graphs": {"cuda_graphs": True},
}


def weights(network):
    return parameters_to_vector(
        weight.detach().cpu().double().contiguous() for weight in network.parameters()
    )


@pytest.mark.parametrize(
    ("mode", "precision", "zero", "pieces"),
    [
        ("eager", "float32", 0, False),
        ("eager", "float16", 2, False),
        ("compiled", "float16", 0, False),
        ("cuda graphs", "bfloat16", 0, False),
        ("cuda graphs", "float16", 0, True),
        ("compiled", "bfloat16", 1, True),
    ],
)
def test_accumulated_steps_follow_plain_torch(monkeypatch, mode, precision, zero, pieces):
    if pieces:  # as on several ranks
        monkeypatch.setattr(ForwardPass, "_piece_bytes", lambda _: 1024)
    torch.manual_seed(0)
    exact = nn.Sequential(
        nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.PReLU(16), nn.Flatten(), nn.Linear(16 * 36, 8)
    ).double()  # fmt: skip
    job, start = Job(device=torch.device(DEVICE)), weights(exact)
    network = copy.deepcopy(exact).to(job.device, torch.float32)
    optimizer = torch.optim.SGD(exact.parameters(), 0.01, 0.9, weight_decay=5e-4)
    settings = TrainSettings(batch=32, accumulate=2, clip=0, precision=precision, zero=zero, **MODES[mode])
    with own_process_group(job):
        engine = Engine(network, settings, job)
        for step in torch.randn(6, 2, 16, 3, 8, 8):
            for images in step:
                engine.backward(engine(images.to(job.device)).float().square().mean())
                (exact(images.double()).square().mean() / 2).backward()
            assert engine.step(0.01, bool(engine.clip()))
            optimizer.step()
            optimizer.zero_grad()
        engine.close()

    assert engine.mode == mode and not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert network[1].num_batches_tracked == 12
    # bfloat16 keeps 8 bits. A lost or stale micro-batch would be off by a third or more.
    assert (weights(network) - weights(exact)).norm() < 0.05 * (weights(exact) - start).norm()
