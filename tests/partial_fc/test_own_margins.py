import pytest
import torch

import partial_fc
from partial_fc import AM, Focal, Loss, PartialFC
from support import heads, margins, own_margins
from support.ranks import on_ranks


def build():
    head = PartialFC(10, 4, Loss(margins.ByNorm(), t=1.2))
    return head, partial_fc.SGD(head, 0.1, 0.9)


def batch(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(6, 4, generator=generator), torch.randint(10, (6,), generator=generator)


@pytest.mark.quick
def test_norms_state_and_per_sample_values_with_no_process_group():
    own_margins.follows_textbook_both_ways()


@pytest.mark.parametrize("world_size", [2, 3])
def test_norms_state_and_per_sample_values_across_ranks(world_size):
    on_ranks(world_size, own_margins.follows_textbook_both_ways)


@pytest.mark.parametrize("optimizer", ["sgd", "dense"])
def test_a_function_that_works_in_place_under_sampling(optimizer):
    heads.follows_reference(heads.Case(Loss(margins.squared, t=1.2), rate=0.5, optimizer=optimizer))


def test_state_resumes_from_the_state_dict():
    (head, optimizer), (resumed, _) = build(), build()
    for seed in range(3):
        loss = head(*batch(seed))
        optimizer.zero_grad()  # between the passes, as many loops have it
        loss.backward()
        optimizer.step()
    resumed.load_state_dict(head.state_dict())
    assert resumed.margin.batches == 3
    assert torch.equal(resumed(*batch(9)), head(*batch(9)))


@pytest.mark.parametrize("drop", ["skip", "zero_grad", "flag on the device", "no_grad"])
def test_a_batch_that_trains_nothing_leaves_the_state(drop):
    head, optimizer = build()
    head(*batch()).backward()
    optimizer.step()
    before = {name: value.clone() for name, value in head.margin.state_dict().items()}
    embeddings, labels = batch()
    for _ in range(2):
        with torch.set_grad_enabled(drop != "no_grad"):
            loss = head(embeddings * torch.inf, labels)
        if loss.requires_grad:
            loss.backward()
    if drop == "skip":
        optimizer.step(skip=True)
    elif drop == "zero_grad":
        optimizer.zero_grad()
    elif drop == "flag on the device":
        head.end_step(torch.tensor(False))
    torch.testing.assert_close(head.margin.state_dict(), before, rtol=0, atol=0)


def test_a_built_in_margin_adds_nothing_to_the_state_dict():
    head, _ = build()
    head.loss = Loss(AM())
    assert list(head.state_dict()) == ["weight", "_extra_state"]


def test_a_margin_that_would_train_wrongly_is_refused():
    learnt = margins.ByNorm()
    learnt.size = torch.nn.Parameter(torch.ones(1))
    for margin, cause in (AM, "callable"), (Focal(), "callable"), (0.35, "callable"), (learnt, "buffers"):
        with pytest.raises(ValueError, match=cause):
            Loss(margin)
    for margin, cause in (lambda c, _: c[:, None], "shape"), (lambda c, _: c.detach() - 0.3, "no gradient"):
        with pytest.raises(ValueError, match=cause):
            PartialFC(10, 4, Loss(margin))(*batch())
