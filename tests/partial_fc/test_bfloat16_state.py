"""A head whose centres and optimiser's tables are stored in bfloat16."""

import copy
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import partial_fc
from partial_fc import AdaFace, Loss, PartialFC, lazy, torch_kernels
from partial_fc.check import check_rounding
from partial_fc.cpp_kernels import CppKernels
from partial_fc.rounding import round_stochastically, rounding_keys
from partial_fc.torch_kernels import TorchKernels
from partial_fc.workspace import Scratch
from support import rounding
from support.heads import SGD_OPTIONS, SV_AM, from_all_ranks
from support.ranks import on_ranks

CPU, NARROW = torch.device("cpu"), torch.bfloat16
CPP = pytest.param("cpp", marks=pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler"))
both_kernel_sets = pytest.mark.parametrize("kernels", ["torch", CPP])


def round_to_nearest(monkeypatch):
    monkeypatch.setattr(torch_kernels, "round_stochastically", lambda values, *_: values.to(NARROW))


def step(head, optimizer, embeddings, labels, weight=1.0):
    (weight * head(embeddings, labels)).backward()
    optimizer.step()


@both_kernel_sets
@pytest.mark.parametrize("check", [rounding.stores_the_specified_bits, rounding.reaches_rows_past_32_bits])
def test_each_kernel_set_stores_the_specified_bits(kernels, check):
    check(CppKernels(torch.float32, NARROW) if kernels == "cpp" else TorchKernels(CPU))


@pytest.mark.quick
def test_rounding_keeps_the_mean_and_is_independent_along_every_axis():
    """A value a quarter of the way to the next goes up with probability 1/4."""
    values, scratch = torch.full((64, 64), 1 + 2**-9), Scratch(CPU)
    keys = [key for seed in range(2) for steps in range(16) for key in rounding_keys(seed, steps, 0)]
    rounded = [round_stochastically(values.clone(), torch.arange(64), key, scratch).float() for key in keys]
    assert torch.stack(rounded).unique().tolist() == [1, 1 + 2**-7]
    scores = ((torch.stack(rounded) > 1).double() - 0.25) / (0.25 * 0.75) ** 0.5
    four_errors = 4 / scores.numel() ** 0.5
    assert scores.mean().abs() < four_errors
    # The next table, step and seed; the next class; the next column; and the diagonal.
    for shift in (1, 0, 0), (3, 0, 0), (48, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 2), (0, 1, -1):
        assert (scores * scores.roll(shift, (0, 1, 2))).mean().abs() < 1.5 * four_errors, shift


@both_kernel_sets
@pytest.mark.parametrize("compute_dtype", [torch.float32, torch.bfloat16])
def test_a_step_is_the_float32_step_rounded_once(kernels, compute_dtype, monkeypatch):
    monkeypatch.setattr("partial_fc.check.SHAPES", [(203, 45, 75), (300, 64, 128)])
    assert check_rounding("cpu", compute_dtype, kernels) < 1e-3


def test_the_self_check_fails_rounding_to_nearest(monkeypatch):
    round_to_nearest(monkeypatch)
    monkeypatch.setattr("partial_fc.check.SHAPES", [(203, 45, 75)])
    with pytest.raises(ArithmeticError, match="otherwise than the reference rounds it"):
        partial_fc.check_kernels("cpu", kernels="torch", state_dtype=NARROW)


def gain_from_tiny_updates(state_dtype, kind, rate, kernels):
    """Return how far the centres' cosine to their targets rises. No value changes by half a bfloat16 step."""
    generator = torch.Generator().manual_seed(0)
    targets = torch.randn(256, 32, generator=generator)
    start = torch.randn(256, 32, generator=generator).sign() * 1.5  # where bfloat16's values are 2^-7 apart
    head = PartialFC(256, 32, Loss(scale=4), rate, state_dtype=state_dtype, kernels=kernels)
    head.load_centers(start)
    optimizer = partial_fc.SGD(head, 0.1, 0.9) if kind == "sgd" else partial_fc.AdamW(head, 4e-4)
    before = head.centers()
    for _ in range(200):
        labels = torch.randint(256, (64,), generator=generator)
        step(head, optimizer, targets[labels], labels)
        if state_dtype == torch.float32:
            assert (head.centers() - before).abs().max() < 2**-8
            before = head.centers()
    rise = F.cosine_similarity(head.centers().float(), targets) - F.cosine_similarity(start, targets)
    return rise.mean().item()


@pytest.mark.parametrize(("kind", "rate"), [("sgd", 0.5), ("adamw", 1.0)])
@both_kernel_sets
def test_it_learns_when_every_update_is_below_the_resolution(kind, rate, kernels, monkeypatch):
    wide, narrow = (gain_from_tiny_updates(dtype, kind, rate, kernels) for dtype in (torch.float32, NARROW))
    assert wide > 0.005 and narrow == pytest.approx(wide, rel=0.1)
    if kernels == "torch":
        round_to_nearest(monkeypatch)
        assert gain_from_tiny_updates(NARROW, kind, rate, kernels) < 0.2 * wide


@both_kernel_sets
@pytest.mark.parametrize("ring_size", [4, 1024])
def test_rows_that_are_not_sampled_decay_as_under_dense_sgd(kernels, ring_size, monkeypatch):
    """With the small ring the sweep stores each row every third step, and with the large one hardly ever."""
    monkeypatch.setattr(lazy, "RING_SIZE", ring_size)
    options = {"lr": 0.01, "momentum": 0.9, "weight_decay": 5e-4}
    head = PartialFC(2000, 32, sample_rate=0.01, state_dtype=NARROW, kernels=kernels)
    head.load_centers(torch.ones(2000, 32))
    value = torch.ones((), dtype=torch.float64, requires_grad=True)
    optimizer, dense = partial_fc.SGD(head, **options), torch.optim.SGD([value], **options)
    value.grad = torch.zeros_like(value)
    for _ in range(60):
        step(head, optimizer, torch.ones(1, 32), torch.tensor([0]), weight=0)
        dense.step()
    centers = head.centers()
    assert 1 - centers.double().mean() == pytest.approx(1 - value.item(), rel=0.03)
    optimizer.catch_up()
    assert torch.equal(head.weight, centers)


@both_kernel_sets
def test_adams_second_moment_and_weight_decay_fade_at_their_rates(kernels):
    head = PartialFC(200, 32, state_dtype=NARROW, kernels=kernels)
    optimizer = partial_fc.AdamW(head, lr=1e-3, weight_decay=0.5)
    weight, _, square = optimizer.tables()
    weight.fill_(1), square.fill_(1)
    for _ in range(100):
        step(head, optimizer, torch.ones(1, 32), torch.tensor([0]), weight=0)
    assert square.double().mean() == pytest.approx(0.999**100, abs=1e-3)
    assert weight.double().mean() == pytest.approx((1 - 5e-4) ** 100, abs=1e-3)


def test_micro_batches_are_summed_in_float32():
    heads = [PartialFC(300, 16, SV_AM, 0.3, state_dtype=dtype, tile_rows=32) for dtype in (NARROW, None)]
    heads[1].load_centers(heads[0].centers())
    for head in heads:
        optimizer, generator = partial_fc.SGD(head, **SGD_OPTIONS), torch.Generator().manual_seed(0)
        for size in 5, 9, 7:
            embeddings = torch.randn(size, 16, generator=generator)
            head(embeddings, torch.randint(300, (size,), generator=generator)).backward()
        optimizer.step()
    key = heads[0].rounding_keys(1).weight
    expected = round_stochastically(heads[1].centers(), torch.arange(300), key, Scratch(CPU))
    assert torch.equal(heads[0].centers(), expected)


def rounds_alike_on_any_ranks():
    found = []
    for group in None, dist.new_subgroups(1)[0]:
        head = PartialFC(101, 13, state_dtype=NARROW, seed=3, group=group)
        start, optimizer = head.centers(), partial_fc.SGD(head, lr=0.1, momentum=0.9, weight_decay=0.01)
        for _ in range(3):
            step(head, optimizer, torch.ones(1, 13), torch.tensor([0]), weight=0)
        assert not torch.equal(head.centers(), start)
        found.append(head.centers())
    assert torch.equal(torch.cat(from_all_ranks(found[0])), found[1])


def test_the_bits_do_not_depend_on_the_world_size():
    on_ranks(3, rounds_alike_on_any_ranks)


@pytest.mark.parametrize("optimizer_class", [partial_fc.SGD, partial_fc.AdamW])
def test_nothing_larger_than_a_bfloat16_table_is_allocated(optimizer_class):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        head = PartialFC(50_000, 16, SV_AM, 0.02, state_dtype=NARROW)
        optimizer = optimizer_class(head, lr=0.1)
        step(head, optimizer, torch.randn(4, 16), torch.arange(4))
        head.centers(), head.state_dict(), optimizer.state_dict(), optimizer.catch_up()
    assert max(event.self_cpu_memory_usage for event in trace.events()) == 50_000 * 16 * 2
    assert {table.dtype for table in optimizer.tables()} == {NARROW}


def test_all_but_the_tables_stays_float32_until_double():
    head = PartialFC(30, 8, Loss(AdaFace()), 0.5, state_dtype=NARROW)
    optimizer, wide = partial_fc.SGD(head, **SGD_OPTIONS), PartialFC(30, 8, Loss(AdaFace()), 0.5)
    wide.load_state_dict(copy.deepcopy(head.state_dict()))
    embeddings, labels = torch.randn(4, 8), torch.arange(4)
    loss = head(embeddings, labels)
    torch.testing.assert_close(loss, wide(embeddings, labels), rtol=0, atol=0)
    assert head.margin.norm_mean.dtype == torch.float32
    loss.backward()
    optimizer.step()
    step(head.double(), optimizer, embeddings, labels)
    assert {head.state_dtype, *(table.dtype for table in optimizer.tables())} == {torch.float64}


def test_ways_to_lose_updates_are_named():
    batch = torch.randn(2, 8), torch.arange(2)
    with pytest.raises(TypeError, match=r"round to nearest.*partial_fc\.SGD"):
        PartialFC(10, 8, state_dtype=NARROW)(*batch).backward()
    for head in PartialFC(10, 8).bfloat16(), PartialFC(10, 8, state_dtype=NARROW).half():
        with pytest.raises(TypeError, match=r"round updates away.*state_dtype=torch\.bfloat16"):
            head(*batch)
    with pytest.raises(ValueError, match="state_dtype must be bfloat16 or float32"):
        PartialFC(10, 8, state_dtype=torch.float16)
    with pytest.raises(ValueError, match="leave dtype out"):
        PartialFC(10, 8, state_dtype=NARROW, dtype=torch.float64)
