"""Every protocol against a brute-force version, with tied scores, in small tiles and on several ranks."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import brute_force
from support.brute_force import tied_embeddings
from svface.pipelines.evaluate.protocols.blufr import Blufr, BlufrTrial, read_blufr, score_blufr
from svface.pipelines.evaluate.protocols.megaface import replace_noise, score_megaface
from svface.pipelines.evaluate.protocols.trillion import score_trillion
from svface.pipelines.metrics import comparing, tiles
from svface.pipelines.metrics.roc import tar_at_far
from svface.pipelines.metrics.tiles import Scorer
from svface.pipelines.metrics.top_scores import TopImpostors, TopPerRow
from svface.pipelines.runtime.job import Job

CPU = Job(device=torch.device("cpu"))


@pytest.fixture(params=["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def job(request, monkeypatch):
    if request.param == "numpy":
        return Job.without_torch()
    monkeypatch.setattr(tiles, "MOST_SCORES_IN_NUMPY", 0)
    return Job(device=torch.device(request.param))


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "MOST_ROWS_AND_COLUMNS", dict.fromkeys(("cpu", "cuda"), (128, 320)))


def crowd(images, people, seed, **options):
    labels = np.random.default_rng(seed).integers(people, size=images)
    return tied_embeddings(labels, seed, **options), labels


def assert_points(results, genuine, impostor, rule="default"):
    curves = results.curves
    assert (curves.genuine_pairs, curves.impostor_pairs) == (len(genuine), len(impostor))
    assert any(point.tar for point in curves.points)
    for point in curves.points:
        assert (point.tar, point.achieved_far) == brute_force.point(genuine, impostor, point.far, rule)


@pytest.mark.quick
def test_the_rules_give_their_worked_values():
    genuine = np.array([0.9, 0.8, 0.7, 0.6, 0.4])
    impostor = np.array([0.7, 0.5, 0.5, 0.3, 0.2, 0.1, 0.1, 0, -0.1, -0.2])
    assert [tar_at_far(genuine, impostor, far, "blufr").tar for far in (0.1, 0.2, 0.3)] == [0.6, 0.8, 0.8]


scores = st.lists(st.integers(-4, 4).map(lambda score: score / 4), min_size=1, max_size=40).map(np.array)


@pytest.mark.parametrize("rule", ["default", "blufr", "nearest"])
@given(scores, scores, st.sampled_from([0.01, 0.1, 0.25, 0.29, 0.5]))
def test_each_rule_with_ties(rule, genuine, impostor, far):
    found = tar_at_far(genuine, impostor, far, rule)
    assert (found.tar, found.achieved_far) == brute_force.point(genuine, impostor, far, rule)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("keep", [1, 7, 900, 200_000])
def test_the_largest_scores_are_exact(job, small_tiles, tied, keep):
    left, right = (crowd(size, size, size)[0] for size in (150, 1001))
    if not tied:  # still exact products
        right *= np.random.default_rng(0).integers(1, 1 << 12, (len(right), 1)) / (1 << 12)
    matrix = left @ right.T
    largest, best = TopImpostors(keep, matrix.size, job), TopPerRow(len(left), min(keep, 50), job)
    comparing.against(Scorer(*matrix.shape, job), left, right, largest, best)
    found = largest.result()
    assert np.array_equal(found.top, np.sort(matrix, axis=None)[::-1][:keep])
    assert found.reaching(found.top[-1]) == np.sum(matrix >= found.top[-1])
    assert found.histogram.sum() == matrix.size
    assert np.array_equal(best.result(), -np.sort(-matrix)[:, : min(keep, 50)])


@pytest.mark.quick
def test_megaface(job, small_tiles):
    (probes, people), (distractors, _) = crowd(201, 25, 1, flips=0.06), crowd(5003, 5003, 2)
    distractors = distractors[(distractors @ probes.T).max(axis=1) < 1]
    found = score_megaface(probes, people, distractors, job, removed=1000)
    ranks = brute_force.megaface_ranks(probes, people, distractors)
    assert found.cmc == [np.mean(ranks <= rank) for rank in range(1, 101)]
    assert 0 < found.figures["accuracy"] == found.cmc[0] < found.cmc[-1]
    impostor = np.concatenate([(probes @ distractors.T).ravel(), np.full(201 * 1000, -np.inf)])
    assert_points(found, brute_force.all_pairs(probes, people)[0], impostor)


@pytest.mark.parametrize("dim", [100, 512])
def test_a_copy_of_the_mate_among_the_distractors_always_wins_the_tie(job, dim):
    rng, people = np.random.default_rng(0), np.arange(302) // 2
    probes = rng.normal(size=(151, dim))[people] + 0.3 * rng.normal(size=(302, dim))
    everyone = np.concatenate([probes, rng.normal(size=(4500, dim))])
    everyone = (everyone / np.linalg.norm(everyone, axis=1, keepdims=True)).astype(np.float32)
    found = score_megaface(everyone[:302], people, rng.permutation(everyone), job)
    assert found.cmc[:3] == [0, 0, 1]  # behind the probe's own copy and the mate's


def test_a_model_that_maps_all_faces_to_one_point_scores_nothing(job):
    same = np.full((3000, 7), 7**-0.5, np.float32)
    found = score_megaface(same[:400], np.arange(400) // 4, same, job)
    assert set(found.headlines.values()) == {0}


def test_a_noisy_probe_becomes_its_persons_mean():
    probes = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]], np.float32)
    cleaned = replace_noise(probes, np.array([0, 0, 0, 1]), np.array([False, False, True, False]))
    np.testing.assert_allclose(cleaned, [[1, 0], [0, 1], [0.5**0.5] * 2, [0, -1]])


def trillion_case():
    return *crowd(1230, 90, 3, flips=0.04), crowd(700, 700, 4)[0]


@pytest.mark.quick
def test_trillion(job, small_tiles):
    labelled, people, distractors = trillion_case()
    found = score_trillion(labelled, people, distractors, job)
    genuine, impostor = brute_force.all_pairs(labelled, people)
    assert_points(found, genuine, np.concatenate([impostor, (labelled @ distractors.T).ravel()]))
    assert found.figures["accuracy"] == brute_force.trillion_identification(labelled, people, distractors)
    assert found.headlines["Verification TPR at FAR 1e-9"] is None
    assert found.headlines["Verification TPR at FAR 1e-6"] is not None


def test_trillion_identification_needs_a_thousand_queries_and_finds_clear_mates():
    rng, people = np.random.default_rng(0), np.arange(1500) // 5
    rows = rng.normal(size=(300, 64))[people] + 0.8 * rng.normal(size=(1500, 64))
    rows = (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)
    labelled, distractors = rows[:1400], rows[1400:]
    expected = brute_force.trillion_identification(labelled, people[:1400], distractors)
    assert 0.5 < score_trillion(labelled, people[:1400], distractors, CPU).figures["accuracy"] == expected < 1
    assert score_trillion(labelled[:1245], people[:1245], distractors, CPU).figures["accuracy"] is None


def blufr_case():
    embeddings, people = crowd(700, 150, 5, flips=0.05)
    trials = []
    for seed in range(3):
        test = np.random.default_rng(seed).permutation(700)[:600]
        gallery = test[np.unique(people[test], return_index=True)[1][:60]]
        trials.append(BlufrTrial(test, gallery, np.setdiff1d(test, gallery)))
    return embeddings, Blufr([], people, trials)


def test_blufr(job, small_tiles):
    embeddings, blufr = blufr_case()
    found, people = score_blufr(embeddings, blufr, job), blufr.people
    pairs = [brute_force.all_pairs(embeddings[trial.test], people[trial.test]) for trial in blufr.trials]
    searches = [brute_force.open_set(embeddings, people, *trial[1:]) for trial in blufr.trials]
    for key, trials, far in ("vr", pairs, 1e-3), ("dir", searches, 1e-2):
        rates = [brute_force.point(*scores, far, "blufr")[0] for scores in trials]
        assert found.figures[key]["trials"] == rates and 0 < min(rates) < 1
        assert found.figures[key]["figure"] == pytest.approx(np.mean(rates) - np.std(rates, ddof=1))
    assert_points(found, *pairs[0], "blufr")


def test_blufrs_own_file_has_the_published_counts(real_data):
    blufr = read_blufr(real_data / "formats/blufr/blufr_lfw_config.mat")
    assert (len(blufr.names), len(blufr.trials)) == (13_233, 10)
    assert "Aaron_Eckhart/Aaron_Eckhart_0001.jpg" in blufr.names
    first = Blufr(blufr.names, blufr.people, blufr.trials[:1])
    curves = score_blufr(tied_embeddings(blufr.people, 0), first, CPU).curves
    assert (curves.genuine_pairs, curves.impostor_pairs) == (231_834, 52_612_506)
    _, gallery, probes = blufr.trials[0]
    assert np.isin(blufr.people[probes], blufr.people[gallery]).sum() == 4832 == len(probes) - 4449


def in_small_tiles(work, job):
    tiles.MOST_ROWS_AND_COLUMNS["cpu"], before = (128, 320), tiles.MOST_ROWS_AND_COLUMNS["cpu"]
    try:
        return work(job).model_dump()
    finally:
        tiles.MOST_ROWS_AND_COLUMNS["cpu"] = before


def test_three_ranks_find_what_one_does():
    from support.training import run_all

    works = [partial(score, *trillion_case()) for score in (score_trillion, score_megaface)]
    works = [partial(in_small_tiles, work) for work in (*works, partial(score_blufr, *blufr_case()))]
    for work, outcome in zip(works, run_all(3, *works), strict=True):
        assert outcome.results == [work(CPU)] * 3
