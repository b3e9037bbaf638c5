"""float16 products, where the plain formula would underflow or overflow."""

import copy
from dataclasses import replace

import pytest
import torch

import partial_fc
from support import extremes, heads
from support.ranks import on_ranks


@pytest.mark.parametrize("make", extremes.BATCHES)
def test_a_large_shard_in_a_gpus_tiles(make):
    extremes.follows_reference(*make(classes=200_003, batch=2), tile_rows=32768)


@pytest.mark.parametrize("factor", [1e-12, -1.0, 1e12])
@pytest.mark.parametrize("make", extremes.BATCHES)
def test_a_large_batch_and_any_scale_of_the_loss(make, factor):
    extremes.follows_reference(*make(classes=40, batch=3000), factor, tile_rows=19)


def test_training_on_ranks_with_sampling_and_micro_batches():
    options = {"compute_dtype": torch.float16, "workspace_mb": 0.001}
    case = heads.Case(
        partial_fc.Loss(partial_fc.AM(), scale=8), options=options, dtype=torch.float32, tolerance=3e-3
    )
    cases = [
        case,
        replace(case, rate=0.02, labels_below=30),
        replace(case, loss=replace(case.loss, mining=partial_fc.Hard(0.5)), rate=0.5, batches=(6, 18)),
    ]
    on_ranks(2, heads.all_follow_reference, cases)


def test_a_second_backward_pass_doubles_the_gradient():
    """The first one rescales kept tiles in place."""
    loss, embeddings, centers, labels = extremes.a_crowd_of_equal_support_vectors(classes=40, batch=3)
    once = partial_fc.PartialFC(40, extremes.DIM, loss, compute_dtype=torch.float16, tile_rows=19)
    once.load_centers(centers)
    twice = copy.deepcopy(once)
    for head, passes in (once, 1), (twice, 2):
        optimizer = partial_fc.SGD(head, lr=1 / passes)
        value = head(embeddings, labels)
        for _ in range(passes):
            value.backward(retain_graph=True)
        optimizer.step()
    torch.testing.assert_close(twice.centers(), once.centers())
