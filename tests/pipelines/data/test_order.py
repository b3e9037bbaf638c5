import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from svface.pipelines.data.loading.order import _mix, replacements, sample_indices, uniforms


@given(st.integers(-5, 2**70), st.integers(1, 3000), st.integers(0, 10**6))
def test_an_epoch_shows_every_image_once(seed, size, epoch):
    indices = sample_indices(seed, epoch * size + np.arange(size), size)
    assert sorted(indices) == list(range(size))
    assert sorted(replacements(seed, epoch, size, 3000)) == list(range(size))


def test_the_hash_is_splitmix64():
    assert _mix(np.array([0, 1234567], np.uint64)).tolist() == [0xE220A8397B1DCDAF, 6457827717110365317]


def test_every_image_is_as_likely_in_every_slot():
    size, epochs = 30, 3000
    orders = sample_indices(0, np.arange(size * epochs), size).reshape(epochs, size)
    for first, second in (np.arange(size), orders), (orders[:, :-1], orders[:, 1:]):
        counts = np.bincount((first * size + second).ravel())
        counts = counts[counts > 0]
        assert len(counts) >= size * (size - 1)
        assert counts.var() < 1.25 * counts.mean()  # chance alone gives a variance of about the mean


def test_a_batch_draws_from_all_of_a_huge_set():
    size = 5_000_000_000
    first, other_seed = (sample_indices(seed, np.arange(1000), size) for seed in (0, 1))
    assert np.histogram(first, 10, (0, size))[0].min() > 60
    assert not set(first) & set(other_seed)


def test_draws_are_uniform_and_independent():
    numbers = uniforms(0, np.arange(20_000), 12)
    np.testing.assert_allclose(numbers.mean(axis=1), 0.5, atol=0.01)
    np.testing.assert_allclose(np.corrcoef(numbers), np.eye(12), atol=0.03)
