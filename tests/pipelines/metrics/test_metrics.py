import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from svface.pipelines.metrics.roc import roc, tar_at_far
from svface.pipelines.metrics.verification import consecutive_folds, fold_accuracies, verify_cosines

pytestmark = pytest.mark.quick

GENUINE = np.array([0.9, 0.8, 0.7, 0.6, 0.4])
IMPOSTOR = np.array([0.7, 0.5, 0.5, 0.3, 0.2, 0.1, 0.1, 0, -0.1, -0.2])
tied_scores = st.lists(st.integers(-5, 5), min_size=1, max_size=30).map(lambda values: np.array(values) / 5)


def test_a_worked_example():
    assert [tar_at_far(GENUINE, IMPOSTOR, far).tar for far in (0.1, 0.2, 0.3)] == [0.8, 0.8, 1.0]
    point = tar_at_far(GENUINE, IMPOSTOR, 0.2)
    assert (point.threshold, point.achieved_far) == (0.5, 0.1)
    curve = roc(GENUINE, IMPOSTOR)
    assert (curve.auc, curve.eer) == pytest.approx((0.91, 0.2))


def test_the_allowed_impostors_are_counted_exactly():
    assert tar_at_far(GENUINE, np.arange(100.0), 0.29).achieved_far == 0.29


@given(tied_scores, tied_scores, st.integers(1, 100))
def test_tar_is_the_best_within_the_far(genuine, impostor, percent):
    within = [t for t in [-9, *genuine, *impostor] if 100 * (impostor > t).sum() <= percent * len(impostor)]
    resolvable = percent * len(impostor) >= 100
    expected = max((genuine > t).mean() for t in within) if resolvable else None
    assert tar_at_far(genuine, impostor, percent / 100).tar == expected


@given(tied_scores, tied_scores)
def test_auc_is_the_chance_that_a_genuine_pair_wins(genuine, impostor):
    curve = roc(genuine, impostor)
    assert curve.auc == pytest.approx((np.sign(genuine[:, None] - impostor).mean() + 1) / 2)
    assert curve.eer == pytest.approx(1 - roc(impostor, genuine).eer)


@given(st.lists(st.tuples(st.integers(0, 80), st.booleans()), min_size=10, max_size=45))
def test_fold_accuracy_equals_the_procedure_written_out(pairs):
    distances, same = np.array([d * 5 / 100 for d, _ in pairs]), np.array([s for _, s in pairs])
    expected = []
    for held_out in np.array_split(np.arange(len(pairs)), 10):
        rest, labels = np.delete(distances, held_out), np.delete(same, held_out)
        best = max(range(400), key=lambda t: np.count_nonzero((rest < t / 100) == labels)) / 100
        expected.append((np.mean((distances[held_out] < best) == same[held_out]), best))
    assert (
        list(zip(*fold_accuracies(distances, same, consecutive_folds(len(pairs))), strict=True)) == expected
    )


def test_one_wrong_pair_shows_in_one_fold():
    same = np.arange(20) % 2 == 0
    cosines = np.where(same, 0.901, 0.252)
    cosines[0] = -1
    result = verify_cosines(cosines, same, consecutive_folds(20), flip=False)
    assert (result.accuracy, result.accuracy_std, result.auc) == pytest.approx((0.95, 0.15, 0.9))
    assert 0.89 < result.threshold <= 0.9


def test_a_collapsed_model_scores_chance():
    result = verify_cosines(np.full(40, 1 + 1e-7), np.arange(40) % 2 == 0, consecutive_folds(40), flip=True)
    assert (result.accuracy, result.auc, result.eer) == (0.5, 0.5, 0.5)
    assert [point.tar for point in result.tar_at_far] == [0, None, None, None]


@pytest.mark.parametrize("scores", [[], [0.5, np.nan]])
def test_missing_scores_give_no_figure(scores):
    with pytest.raises(ValueError, match="present and finite"):
        roc(np.array(scores), IMPOSTOR)
