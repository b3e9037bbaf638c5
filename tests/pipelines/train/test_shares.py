"""`data.shares`: each training set's part of the samples."""

import itertools
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.datasets import people_folder
from support.training import CPU, Run, assert_identical, configured, run_all
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.loading.loader import batches
from svface.pipelines.data.loading.order import shared_indices
from svface.pipelines.recognize.preflight import check_run
from svface.pipelines.runtime.errors import InputError, Stopped
from svface.pipelines.runtime.job import Job


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.floats(0.01, 100)), min_size=1, max_size=4),
    st.sampled_from([0, 10**15]),
)
def test_sets_get_their_shares_evenly_and_their_images_equally_often(sets, start):
    sizes, shares = zip(*sets, strict=True)
    positions = start + np.arange(600)
    found = shared_indices(3, positions, sizes, shares)
    assert np.array_equal(found[5::7], shared_indices(3, positions[5::7], sizes, shares))
    for first, size, share in zip(np.cumsum([0, *sizes]), sizes, shares, strict=False):
        is_own = (found >= first) & (found < first + size)
        assert np.abs(is_own.cumsum() - np.arange(1, 601) * share / sum(shares)).max() <= len(sets)
        assert np.ptp(np.bincount(found[is_own] - first, minlength=size)) <= (2 if start else 1)


@pytest.fixture(scope="module")
def both(faces, tmp_path_factory):
    return f"[{faces},{people_folder(tmp_path_factory.mktemp('own'), people=2, shots=2, side=16)}]"


def test_the_order_is_the_same_for_both_loaders_and_any_ranks(both):
    def shown(loader, ranks):
        data = configured(both, "run", "data.shares=[2,1]", f"data.loader={loader}").data
        look, parts = {"side": 16, "mean": 0, "std": 1, "seed": 1, "batch": 150, "start": 0}, []
        for rank in range(ranks):
            with closing(batches(open_dataset(data.train), data, Job(rank, ranks, CPU), **look)) as stream:
                parts.append([batch.labels.numpy() for batch in itertools.islice(stream, 2)])
        return np.concatenate(parts, axis=1)

    labels = shown("dali", 1)  # whose second batch comes from the reader process
    assert np.array_equal(labels, shown("torch", 2))
    assert (labels >= 41).sum(axis=1).tolist() == [50, 50]


def test_a_run_resumes_exactly_and_refuses_other_shares(both, tmp_path):
    whole, cut = (configured(both, tmp_path / name, "data.shares=[0.75,0.25]") for name in "ab")
    first, stopped, refused, _ = run_all(
        2, Run(whole), Run(cut, stop_at=3), Run(configured(both, cut.out)), Run(cut)
    )
    assert "gives 25% of the samples, so the run shows each of its 4 images about 7.5 times" in first.log
    assert stopped.error(Stopped) and "data.shares was [0.75, 0.25]" in refused.error(InputError)
    assert_identical(whole.out, cut.out)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data.shares=1"], "one for each set"),
        (["data.shares=[1,0]"], "greater than 0"),
        (["data.shares=[1,1]", "data.exclude=[person_000,person_001]"], "leaves no image"),
    ],
)
def test_shares_that_cannot_be_met_are_refused(both, tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        check_run(configured(both, tmp_path, *keys), 1)
