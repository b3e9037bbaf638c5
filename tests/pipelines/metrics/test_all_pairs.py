import itertools
import math
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from support.training import run_all
from svface.pipelines.evaluate.protocols.verify import Members, score_all_pairs
from svface.pipelines.metrics import tiles
from svface.pipelines.metrics.intervals import Errors
from svface.pipelines.runtime.job import Job

CPU = Job(device=torch.device("cpu"))


def faces(seed, count, levels=1000):
    """Entries are multiples of a power of two, so that float32 sums them exactly. Few levels give ties."""
    rng = np.random.default_rng(seed)
    people = rng.permutation(np.r_[0, 0, 1, rng.integers(0, count // 3 + 2, count - 3)])
    scale = 2 ** math.ceil(math.log2(levels * 6))
    centres = rng.integers(-levels, levels + 1, (people.max() + 1, 8))
    queries, gallery = (
        (centres[people] + rng.integers(-levels, levels + 1, (count, 8))) / scale for _ in "qg"
    )
    return queries.astype(np.float32), gallery.astype(np.float32), people


def by_the_book(queries, gallery, people, rows):
    order = sorted(rows, key=lambda row: (people[row], row))
    first, second = np.array(list(itertools.combinations(order, 2)), int).reshape(-1, 2).T
    scores, same = (queries[first].astype(float) * gallery[second]).sum(1), people[first] == people[second]
    return scores[same], scores[~same]


def assert_exact(results, queries, gallery, people, groups):
    genuine, impostor = by_the_book(queries, gallery, people, range(len(people)))
    assert (results.curves.genuine_pairs, results.curves.impostor_pairs) == (len(genuine), len(impostor))
    for point in results.curves.points:
        if not (k := math.floor(Fraction(str(point.far)) * len(impostor))):
            assert point.threshold is None and point.tar is None
            continue
        assert point.threshold == np.sort(impostor)[::-1][k]
        assert point.tar == np.mean(genuine > point.threshold)
        assert point.achieved_far == np.mean(impostor > point.threshold) <= point.far
        assert point.tar_interval[0] <= point.tar + 1e-12 and point.tar <= point.tar_interval[1] + 1e-12
    for name, group in (results.groups.groups if results.groups else {}).items():
        genuine, impostor = by_the_book(queries, gallery, people, groups[name].rows)
        threshold = results.figures["threshold"]
        assert (group.false_accepts, group.impostor_pairs) == ((impostor > threshold).sum(), len(impostor))
        assert (group.false_rejects, group.genuine_pairs) == ((genuine <= threshold).sum(), len(genuine))


def halves(count):
    return {"even": Members(np.arange(0, count, 2)), "odd": Members(np.arange(1, count, 2))}


@pytest.mark.quick
@pytest.mark.parametrize("in_numpy", [True, False])
@given(
    st.integers(0, 999), st.integers(3, 150), st.sampled_from([1, 3, 300]), st.sampled_from([None, 0.29, 0.9])
)
def test_thresholds_and_rates_are_those_of_sorting_every_pair(in_numpy, seed, count, levels, far):
    queries, gallery, people = faces(seed, count, levels)
    gallery, groups = (gallery if seed % 2 else queries), halves(count) | {"none": Members(np.empty(0, int))}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiles.MOST_ROWS_AND_COLUMNS, "cpu", (64, 64))
        patch.setattr(tiles, "MOST_SCORES_IN_NUMPY", in_numpy << 24)
        results = score_all_pairs(queries, gallery, people, CPU, far, groups)
    assert_exact(results, queries, gallery, people, groups)
    assert sum(results.curves.impostor) == pytest.approx(1) == sum(results.curves.genuine)


def _on_small_tiles(in_numpy, job):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiles.MOST_ROWS_AND_COLUMNS, "cpu", (64, 128))
        patch.setattr(tiles, "MOST_SCORES_IN_NUMPY", in_numpy << 24)
        return score_all_pairs(*faces(0, 300, 300), job, 0.01, halves(300))


def test_three_ranks_give_the_same():
    for outcome in run_all(3, partial(_on_small_tiles, True), partial(_on_small_tiles, False)):
        assert outcome.results[0] == outcome.results[2] and outcome.value.groups
        assert_exact(outcome.value, *faces(0, 300, 300), halves(300))


@pytest.mark.gpu
def test_a_gpu_gives_the_same():
    results = score_all_pairs(*faces(0, 900, 300), Job(), 0.01, halves(900))
    assert_exact(results, *faces(0, 900, 300), halves(900))


def test_with_one_pair_for_each_person_the_interval_is_wilsons():
    for wrong in 0, 7, 200:
        errors = Errors((np.arange(200) < wrong).astype(int), np.ones(200, int), 1)
        assert errors.interval == pytest.approx(
            binomtest(wrong, 200).proportion_ci(method="wilson"), abs=2e-4
        )


def test_impostor_pairs_that_a_list_chains_into_one_person_are_one_trial():
    errors = Errors(np.array([0]), np.array([40]), 2)
    assert errors.interval == pytest.approx(binomtest(0, 1).proportion_ci(method="wilson"), abs=2e-4)


def test_intervals_hold_where_errors_cluster_in_people_and_those_over_pairs_do_not():
    """Each person has error rates of their own. The truth is their mean over all possible people."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        rejects = Errors(rng.binomial(45, rng.beta(0.3, 2.7, 60)), np.full(60, 45), 1)
        appeal = rng.gamma(2, 0.5, 60)
        matches = np.triu(rng.binomial(100, 0.01 * np.outer(appeal, appeal)), 1)
        accepts = Errors((matches + matches.T).sum(1), np.full(60, 5900), 2)
        for errors, truth in (rejects, 0.1), (accepts, 0.01):
            naive = binomtest(errors.count, errors.pairs).proportion_ci(method="wilson")
            covered.append([low <= truth <= high for low, high in (errors.interval, naive)])
    ours, over_pairs = np.reshape(covered, (400, 2, 2)).mean(0).T
    assert ((ours > 0.91) & (ours < 0.99)).all() and (over_pairs < 0.65).all()


def test_a_group_with_many_false_accepts_shows_and_a_small_one_is_not_judged():
    rng, people = np.random.default_rng(0), np.arange(103).repeat(4)
    rows = rng.normal(size=(103, 64))[people] + rng.normal(size=(412, 64))
    rows[320:400] += 0.8 * rng.normal(size=64)  # as a mask does, it makes strangers alike
    rows = (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)
    edges = {"bare": (0, 320), "masked": (320, 400), "few": (400, 412)}
    groups = {name: Members(np.arange(*ends)) for name, ends in edges.items()}
    found = score_all_pairs(rows, rows, people, CPU, 0.01, groups).groups
    assert found.groups["few"].too_small == ["far", "frr"] and not found.groups["masked"].too_small
    gap = found.ratios["far"]
    assert (gap.worst, gap.best, gap.distinct) == ("masked", "bare", True)
    assert gap.ratio == found.groups["masked"].far / found.groups["bare"].far > 15
