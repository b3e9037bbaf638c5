"""Simulated embeddings of two models that err on much the same people, and how often an interval is right."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from svface.pipelines.evaluate.protocols.baseline import compare_all_pairs, compare_listed_pairs
from svface.pipelines.evaluate.protocols.verify import EmbeddedFaces
from svface.pipelines.report.results import WorstPair
from svface.pipelines.runtime.job import Job

DIM, SHARED = 32, 0.9  # the share of the variance that both models have in common
POPULATION = 60_000


def unnamed(images, same, score):
    return WorstPair(same=same, score=score, names=tuple(map(str, images)))


@dataclass
class TwoModels:
    gain: float
    """The new model's noise is smaller by this share."""

    def embed(self, rng, people):
        """Each person is hard or easy for both models, and so is each photo."""

        def draw(count):
            common, *own = rng.standard_normal((3, count, DIM), np.float32)
            return SHARED**0.5 * common + (1 - SHARED) ** 0.5 * np.array(own)

        count = people.max() + 1
        noise = 0.75 * rng.lognormal(0, 0.25, count)[people] * rng.lognormal(0, 0.15, len(people))
        rows = draw(count)[:, people] + np.outer([1 - self.gain, 1], noise)[..., None] * draw(len(people))
        return (rows / np.linalg.norm(rows, axis=2, keepdims=True)).astype(np.float32)

    @cached_property
    def population(self):
        """Each model's genuine and impostor scores on very many people."""
        rows = self.embed(np.random.default_rng(99), np.arange(POPULATION).repeat(2))
        return [
            ((each[::2] * each[1::2]).sum(1), (each[:3000:2] @ each[3000:6000:2].T).ravel()) for each in rows
        ]

    def true_tar_gain(self, far):
        new, old = (
            np.mean(genuine > np.quantile(impostor, 1 - far)) for genuine, impostor in self.population
        )
        return (new - old) * bool(self.gain)

    def true_accuracy_gain(self):
        grid = np.linspace(0, 1, 200)
        new, old = (
            np.max(
                np.searchsorted(np.sort(i), grid) / len(i) + 1 - np.searchsorted(np.sort(g), grid) / len(g)
            )
            / 2
            for g, i in self.population
        )
        return (new - old) * bool(self.gain)

    def verify(self, seed, count, far, famous=()):
        """All pairs of `count` people with a long tail of photos. A third of the people are a group.

        The first people have as many photos as `famous` says.
        """
        rng = np.random.default_rng(seed)
        people = np.arange(count).repeat([*famous, *(1 + rng.geometric(0.3, count - len(famous)))])
        new, old = (EmbeddedFaces(np.arange(len(people)), rows, rows) for rows in self.embed(rng, people))
        group = {"third": np.flatnonzero(people % 3 == 0)}
        return compare_all_pairs(new, old, people, far, group, unnamed, Job.without_torch())

    def pairs(self, seed, count, size):
        """A list of `size` pairs among `count` people with four photos each."""
        rng = np.random.default_rng(seed)
        people, same, who = (
            np.arange(count).repeat(4),
            np.arange(size) % 2 == 0,
            rng.integers(count, size=size),
        )
        other, shot = (who + ~same * rng.integers(1, count, size)) % count, rng.integers(4, size=size)
        pairs = np.column_stack([4 * who + shot, 4 * other + (shot + rng.integers(1, 4, size)) % 4])
        scores = self.embed(rng, people)[:, pairs].prod(2).sum(2).T
        groups = np.where(people % 3, "", "third").tolist()
        return compare_listed_pairs(
            scores, pairs, same, np.arange(size) * 10 // size, people, groups, unnamed
        )


def coverage(differences, truth):
    return np.mean([each.interval[0] <= truth <= each.interval[1] for each in differences])
