"""The tiled, sharded, lazy head against autograd with torch's dense optimisers, in float64."""

import random
from dataclasses import replace

import pytest

from partial_fc import AM, Arc, Loss, lazy
from support import heads
from support.heads import Case
from support.ranks import on_ranks

FIFTY_STEPS = [
    Case(loss, rate=rate, steps=50, labels_below=labels_below)
    for loss, labels_below in [(heads.SV_AM, None), (Loss(Arc(0.5), t=1.2, t_ramp=20), 20), (Loss(), None)]
    for rate in (1.0, 0.5)
]
ODD = [
    Case(classes=2),
    Case(classes=2, rate=0.5, optimizer="adamw"),
    Case(classes=1),
    Case(rate=0.02, labels_below=30),  # more positives than the sample, and ranks that keep no class
    Case(Loss(AM(0.4), t=1.4, scale=64)),
    Case(rate=0.6, options={"workspace_mb": 0}),
    Case(options={"workspace_mb": 0.004}),
    *(Case(rate=rate, optimizer=optimizer) for rate in (1, 0.5, 0.05) for optimizer in ("adamw", "dense")),
    *(
        Case(rate=rate, optimizer=optimizer, batches=(6, 18, 12), options={"workspace_mb": 0.01})
        for rate in (1, 0.8, 0.1)
        for optimizer in ("sgd", "adamw", "dense")
    ),
]
EVERY_LOSS = [Case(loss, classes=41, rate=0.8, steps=2) for loss in heads.EVERY_LOSS]
EVERY_LOSS += [Case(loss, rate=rate, batches=(12, 6)) for loss in heads.FOR_NOISY_DATA for rate in (1, 0.5)]


@pytest.mark.parametrize("cases", [FIFTY_STEPS, ODD, EVERY_LOSS], ids=["fifty_steps", "odd", "every_loss"])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_equals_dense_training(world_size, cases):
    on_ranks(world_size, heads.all_follow_reference, cases)


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(30))
def test_any_shape_with_no_process_group(seed):
    pick = random.Random(seed)
    heads.follows_reference(
        Case(
            replace(pick.choice(heads.EVERY_LOSS), scale=pick.uniform(1, 64)),
            classes=pick.randint(1, 150),
            dim=pick.randint(3, 40),
            batches=tuple(pick.randint(1, 30) for _ in range(pick.randint(1, 3))),
            rate=pick.choice([1, pick.random()]),
            optimizer=pick.choice(["sgd", "adamw", "dense"]),
            options={"tile_rows": pick.randint(1, 60), "workspace_mb": pick.uniform(0, 0.03)},
        )
    )


@pytest.mark.parametrize("ring_size", [2, 5, 16])
def test_rows_idle_for_longer_than_the_ring(monkeypatch, ring_size):
    monkeypatch.setattr(lazy, "RING_SIZE", ring_size)
    heads.follows_reference(Case(rate=0.03, batches=(2,), steps=70))


def test_a_run_longer_than_the_real_ring():
    heads.follows_reference(Case(Loss(scale=4), classes=3000, dim=3, rate=0.001, batches=(2,), steps=1100))


def test_accuracy_and_support_share_are_global():
    heads.reports_global_stats()
    on_ranks(3, heads.reports_global_stats)


def test_first_centres_do_not_depend_on_the_ranks():
    on_ranks(3, heads.starts_alike)


def test_all_ranks_refuse_together():
    on_ranks(2, heads.refuses_together)
