"""float16 with loss scaling: small gradients survive, and an overflow is no divergence."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from support.training import NOISY, Run, assert_identical, configured, losses, plain_torch, run_all, tensors
from svface.pipelines.runtime.hardware.precision import compute_dtype
from svface.pipelines.train.engine import loss_scale
from svface.pipelines.train.engine.deepspeed_engine import Engine
from svface.pipelines.train.settings import TrainSettings


@pytest.mark.parametrize(
    ("capability", "dtype"), [((7, 0), torch.float16), ((7, 5), torch.float16), ((8, 0), torch.bfloat16)]
)
def test_auto_takes_float16_on_cards_without_bfloat16(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert compute_dtype("auto", torch.device("cuda")) == dtype


@dataclass
class Steps:
    """Of y = w x with x = 1 and w = 0, so that the gradient of a step is its factor on the last rank."""

    zero: int
    factors: tuple

    def __call__(self, job):
        network = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(network.weight)
        options = {"precision": "float16", "momentum": 0, "weight_decay": 0, "clip": 0, "zero": self.zero}
        engine, seen = Engine(network, TrainSettings(batch=job.world_size, **options), job), []
        for factor in self.factors:
            factor = factor * job.world_size if job.rank == job.world_size - 1 else 0
            engine.backward(engine(torch.ones(1, 1)).sum() * factor)
            applied = engine.step(1.0, engine.clip(), job.sum(engine.diverged().int()) > 0)
            seen.append(
                tuple(x.item() for x in (applied, engine.overflowed, engine.loss_scale, network.weight))
            )
        return seen


def test_every_zero_stage_tells_an_overflow_from_a_divergence():
    tiny = 2.0**-30  # float16 ends at 2 ** -24, and at 65,504
    factors = tiny, torch.nan, 2.0**6, 2.0**6, 2.0**6, *[2.0**20] * 9
    for outcome in run_all(2, *(Steps(zero, factors) for zero in (0, 1, 2))):
        assert outcome.results[0] == outcome.results[1]
        assert outcome.value[:5] == [
            (True, False, 1024, -tiny),
            (False, False, 1024, -tiny),
            (False, True, 512, -tiny),
            (False, True, 256, -tiny),
            (True, False, 256, -64),
        ]
        assert outcome.value[-2:] == [(False, True, 1, -64), (False, False, 1, -64)]


class RestlessScale(Run):
    def meddle(self, task):
        loss_scale.INITIAL_SCALE, loss_scale.GROWTH_INTERVAL = 2.0**16, 2


@pytest.mark.parametrize("zero", [0, 2])
def test_the_scale_is_saved_and_its_overflows_stop_nothing(faces, tmp_path, zero):
    options = *NOISY, "train.precision=float16", "train.max_skipped=1", "train.steps=16", f"train.zero={zero}"
    whole, stopped = (configured(faces, tmp_path / name, *options) for name in "ab")
    attempts = [RestlessScale(stopped, stop_at=at) for at in (1, 11, None)]
    first, *_, last = run_all(2, RestlessScale(whole), *attempts)
    assert first.value.step == last.value.step == 16 and "not finite" not in first.log
    assert 1 < tensors(whole.out)["optimizer/loss_scale"] < 2**16
    assert_identical(whole.out, stopped.out)


def test_float16_follows_float32_and_either_resumes_the_other(faces, tmp_path):
    half, full = (configured(faces, tmp_path, f"train.precision={name}") for name in ("float16", "float32"))
    assert run_all(1, Run(half, stop_at=4), Run(full, stop_at=3), Run(half))[-1].value.step == 10
    exact, _ = plain_torch(full)
    assert losses(tmp_path) == pytest.approx(exact, rel=0.005)  # 11 bits, and a logit is 16 times a product
    assert losses(tmp_path) != pytest.approx(exact, rel=1e-6)
