import pytest
import torch

from partial_fc import PartialFC, sampling

pytestmark = pytest.mark.quick

CPU = torch.device("cpu")


@pytest.mark.parametrize("population", [1, 7, 32_769, 40_000, 40_001, 123_457])
def test_a_full_draw_is_a_permutation(population):
    drawn = sampling.draw(population, population, sampling.seeded(CPU, population), CPU)
    assert torch.equal(drawn.sort().values, torch.arange(population))


def test_a_draw_costs_nothing_for_the_rows_it_leaves():
    drawn = sampling.draw(1000, 10**10, sampling.seeded(CPU), CPU)  # a list of all rows would take 80 GB
    assert len(drawn.unique()) == 1000 and 0.99e10 < drawn.max() < 1e10


@pytest.mark.parametrize("population", [1000, 33_000])
def test_negatives_are_uniform_and_independent(population):
    trials, count, labels = 300, population // 10, torch.tensor([5, 5, 900, -3, population])
    chosen = torch.zeros(trials, population)
    for trial in range(trials):
        sample = sampling.choose(labels, population, count, sampling.seeded(CPU, offset=trial))
        chosen[trial, sample.ids] = 1
        assert (
            sample.ids[sample.target_slots[:3]].tolist() == [5, 5, 900]
            and (sample.target_slots[3:] < 0).all()
        )
    assert (chosen.sum(1) == count).all()

    chance = (count - 2) / (population - 2)
    negatives = torch.ones(population, dtype=torch.bool).index_fill(0, labels[:3], False)
    standard = (chosen[:, negatives] - chance) / (chance * (1 - chance)) ** 0.5
    # Each row's count is binomial; neighbours, and the same row in two steps, are uncorrelated.
    assert standard.sum(0).square().mean() / trials == pytest.approx(1, abs=5 * (2 / population) ** 0.5)
    for first, second in (standard[:, 1:], standard[:, :-1]), (standard[1:], standard[:-1]):
        assert abs((first * second).mean()) < 5 / standard.numel() ** 0.5


def test_the_sample_depends_on_seed_and_step_alone():
    def sample(seed, steps, noise):
        torch.manual_seed(noise)
        head = PartialFC(500, 4, sample_rate=0.1, seed=seed)
        head.steps = steps
        head(torch.randn(2, 4), torch.tensor([1, 2]))
        return head.sampled.tolist()

    assert sample(0, 1, noise=0) == sample(0, 1, noise=1)
    assert sample(0, 1, noise=0) not in (sample(1, 0, noise=0), sample(0, 2, noise=0), sample(1, 1, noise=0))
