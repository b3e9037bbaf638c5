"""The tiled search for neighbours against the whole matrix of scores."""

import random

import numpy as np
import pytest
import torch

from svface.pipelines.metrics.arrays import Arrays, TorchArrays
from svface.pipelines.metrics.nearest import MOST_ROWS_AND_SCORES, nearest


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("queries", "faces"), [(0, 3), (1, 1), (1, 200), (17, 5), (40, 131)])
def test_the_nearest_is_the_argmax_of_the_product(seed, queries, faces):
    rng = np.random.default_rng(seed)
    left, right = (rng.integers(-3, 4, (count, 5)).astype(np.float32) for count in (queries, faces))
    people, scores = (rng.integers(0, 4, queries), rng.integers(0, 4, faces)), left @ right.T
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(MOST_ROWS_AND_SCORES, "cpu", (16, 64))
        found = nearest(left, right)[:, 0]
        np.testing.assert_array_equal((found["score"], found["index"]), (scores.max(1), scores.argmax(1)))
        scores[people[0][:, None] == people[1]] = -np.inf
        np.testing.assert_array_equal(nearest(left, right, people=people)["score"][:, 0], scores.max(1))


@pytest.mark.parametrize("device", ["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(10))
def test_the_best_above_a_floor_are_those_of_the_whole_matrix(monkeypatch, device, seed):
    pick, arrays = random.Random(seed), Arrays() if device == "numpy" else TorchArrays(torch.device(device))
    monkeypatch.setitem(
        MOST_ROWS_AND_SCORES, arrays.device.type, (pick.randint(1, 40), pick.randint(40, 400))
    )
    vectors = np.random.default_rng(seed).normal(size=(pick.randint(5, 90), 8))
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float16)
    first, floor = pick.randrange(len(vectors)), pick.uniform(0.1, 0.7)
    scores = vectors.astype(float) @ vectors.astype(float).T
    for diagonal, whole in (None, scores), (first, np.triu(scores, 1)):
        found = nearest(vectors[first:], arrays.put(vectors), arrays, keep=4, floor=floor, diagonal=diagonal)
        for neighbours, row in zip(found, whole[first:], strict=True):
            expected = [at for at in np.argsort(-row)[:4] if row[at] > floor]
            assert [at for at in neighbours["index"] if at >= 0] == expected
