import copy

import pytest
import torch

from svface.pipelines.train.engine.muon import Muon
from svface.pipelines.train.settings import TrainSettings


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(32, 8, 3, 3), (64, 16)])
def test_matrices_follow_torchs_muon_and_the_rest_its_adamw(shape):
    torch.manual_seed(0)
    first = [torch.randn(shape), torch.randn(4, 20), torch.randn(20)]
    ours = [weight.clone().requires_grad_() for weight in first]
    theirs = [weight.clone().requires_grad_() for weight in (first[0].flatten(1), *first[1:])]
    optimizers = [
        Muon(ours, 0.1, weight_decay=0.1),
        torch.optim.Muon(theirs[:1], 0.1, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[1:], 0.1, weight_decay=0.1),
    ]
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.reshape(other.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[1:], theirs[1:])
    moved = (theirs[0] - first[0].flatten(1)).norm()
    assert (ours[0].flatten(1) - theirs[0]).norm() < 0.03 * moved  # torch's multiplies in bfloat16


def test_zero_is_refused():
    with pytest.raises(ValueError, match="needs whole matrices"):
        TrainSettings(optimizer="muon", zero=1)


def test_a_step_that_the_device_flags_changes_nothing():
    torch.manual_seed(0)
    weights = [torch.randn(32, 16, requires_grad=True), torch.randn(16, requires_grad=True)]
    optimizer, states = Muon(weights, 0.1, weight_decay=0.1, fused=True), []
    for found_inf, factor in (0.0, 1), (1.0, torch.nan):
        for weight in weights:
            weight.grad = torch.randn_like(weight) * factor
        optimizer.found_inf = torch.tensor(found_inf)
        optimizer.step()
        states.append(copy.deepcopy([weights, list(optimizer.state.values())]))
    torch.testing.assert_close(*states, rtol=0, atol=0)
