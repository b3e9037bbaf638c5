import copy

import pytest
import torch

import partial_fc
from partial_fc import AM, AdaFace, Arc, Combined, Focal, Hard, Loss, PartialFC, Sphere, reference
from support.heads import EVERY_LOSS, FOR_NOISY_DATA, adaface

pytestmark = pytest.mark.quick

X = torch.tensor([[3, 2, 1], [1, 2, 2], [-2, -1, -4]], dtype=torch.float64)
Y = torch.tensor([0, 2, 3])
W = torch.tensor([[2, 0, 0], [0, 1, 0], [1, 2, 3], [1, 0, 2]], dtype=torch.float64)

# Worked out apart from this code: the loss, and the norms of its gradients by X and by W.
WORKED = [
    (Loss(), [7.601715, 2.611986, 9.795187]),
    (Loss(AM(0.35)), [14.907284, 4.327767, 10.366679]),
    (Loss(Arc(0.5)), [13.117581, 4.778214, 10.805078]),
    (Loss(Arc(0.5, straight_through=True)), [10.571974, 4.157734, 10.287177]),
    (Loss(adaface(mean=3, std=1)), [18.255415, 4.475137, 10.622066]),
    (Loss(AM(0.35), filter=0.4), [11.077347, 2.602424, 9.793761]),
    (Loss(t=1.2), [9.164930, 3.038823, 11.747602]),
    (Loss(AM(0.35), t=1.2), [23.363328, 5.038472, 12.534599]),
    (Loss(Arc(0.5), t=1.2), [18.103409, 5.309823, 12.617202]),
    (Loss(mining=Focal(2)), [7.577417, 2.602426, 9.793744]),
    (Loss(mining=Hard(0.9)), [11.402092]),
    (Loss(AM(0.35), mining=Focal(2)), [14.839763]),
    (Loss(AM(0.35), mining=Hard(0.9)), [20.570739]),
    (Loss(Sphere(4, lambda_start=5)), [18.882604]),
    (Loss(Combined(1, 0.2, 0.3)), [14.472257]),
    (Loss(AM(0.35), t=1.2, fixed=True), [20.897764]),
    (Loss(AM(0.35), t=1.2, t_ramp=10), [14.907284]),
]


def through_head(spec, x, w, y, steps=0):
    head = PartialFC(*w.shape, copy.deepcopy(spec), dtype=w.dtype, tile_rows=3)
    head.load_centers(w)
    head.steps = steps
    x = x.clone().requires_grad_()
    loss = head(x, y)
    loss.backward()
    return loss.detach(), x.grad, head.weight.grad


def through_reference(spec, x, w, y, steps=0):
    x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
    loss = reference.loss(x, w, y, copy.deepcopy(spec), steps=steps)
    loss.backward()
    return loss.detach(), x.grad, w.grad


@pytest.mark.parametrize("path", [through_head, through_reference])
@pytest.mark.parametrize(("spec", "expected"), WORKED)
def test_worked_values(path, spec, expected):
    norms = [float(result.norm()) for result in path(spec, X, W, Y)]
    assert norms[: len(expected)] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("path", [through_head, through_reference])
def test_schedules_follow_the_steps(path):
    def loss(spec, steps=0):
        return float(path(spec, X, W, Y, steps)[0])

    assert loss(Loss(AM(), t=1.4, t_ramp=10), steps=5) == pytest.approx(23.363328)
    assert loss(Loss(AM(), t=1.2, t_ramp=10), steps=99) == pytest.approx(23.363328)
    assert loss(Loss(Sphere(4)), steps=9_999) == pytest.approx(loss(Loss(Sphere(4, 250, 250))))
    assert loss(Loss(Sphere(4)), steps=200_000) == pytest.approx(18.882604)


@pytest.mark.parametrize(
    "spec", [*EVERY_LOSS, *FOR_NOISY_DATA, Loss(Arc(), t=1.4, scale=64), Loss(scale=64, mining=Focal(0.5))]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_cosines_of_one_and_minus_one_and_a_zero_embedding(spec, dtype):
    w = torch.tensor([[2, 0, 0], [0, 1, 0], [0, 0, 4], [-1, 0, 0]], dtype=dtype)
    x = torch.tensor([[3, 0, 0], [0, -2, 0], [0, 0, 0], [1, 0, 0]], dtype=dtype)
    y = torch.tensor([0, 1, 2, 3])
    for actual, expected in zip(through_head(spec, x, w, y), through_reference(spec, x, w, y), strict=True):
        assert actual.isfinite().all()
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_adaface_takes_a_batch_of_one_and_forgets_a_skipped_step():
    head = PartialFC(4, 3, Loss(margin := AdaFace()), dtype=torch.float64)
    optimizer = partial_fc.SGD(head, 0.1)
    for embeddings, skip in (X[1:2], False), (X * torch.inf, True):
        head(embeddings, Y[: len(embeddings)]).backward()
        optimizer.step(skip=torch.tensor(skip))
        assert [margin.norm_mean, margin.norm_std] == pytest.approx([0.99 * 20 + 0.01 * 3, 100])


def test_hard_mining_counts_exactly_and_breaks_ties_by_position():
    losses = torch.ones(100, requires_grad=True)
    Hard(0.29)(losses).backward()
    assert losses.grad.nonzero().flatten().tolist() == list(range(29))


def test_an_idle_row_decays_to_its_worked_value():
    head = PartialFC(50, 2, sample_rate=0.01, dtype=torch.float64)
    head.load_centers(torch.ones(50, 2))
    optimizer = partial_fc.SGD(head, lr=0.1, momentum=0.9, weight_decay=5e-4)
    state = optimizer.state[head.weight]["momentum_buffer"].fill_(0.5)
    for _ in range(100):
        head(torch.ones(1, 2), torch.tensor([0])).backward()
        optimizer.step()
    optimizer.catch_up()
    assert [head.weight[49, 0].item(), state[49, 0].item()] == pytest.approx(
        [0.52328153, 0.00264344], abs=1e-8
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: Loss(t=0.2),
        lambda: Loss(margin=0.35),
        lambda: Loss(scale=float("nan")),
        lambda: AM(-0.1),
        lambda: Arc(28.6),
        lambda: Sphere(1.35),
        lambda: Combined(0),
        lambda: AdaFace(h=-1),
        lambda: Loss(filter=0),
        lambda: Loss(filter=40),
        lambda: Hard(90),
        lambda: Focal(-1),
    ],
)
def test_impossible_settings_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()
