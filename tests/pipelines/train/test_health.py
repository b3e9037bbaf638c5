"""Non-finite steps, corrupt records and slow data."""

import itertools
import logging
import time
from dataclasses import dataclass

import pytest
import torch

from support.datasets import face_records, write_records
from support.training import (
    NOISY,
    Run,
    assert_equals_plain_torch,
    checkpoints,
    configured,
    metrics,
    run_all,
    tensors,
)
from svface.pipelines.checkpoints.checkpoint import Progress
from svface.pipelines.runtime.errors import InputError, Stopped, SvfaceError
from svface.pipelines.runtime.job import Job
from svface.pipelines.train import throughput
from svface.pipelines.train.health import Health
from svface.pipelines.train.schedule import Schedule
from svface.pipelines.train.trainer import Step


@dataclass
class NonFinite(Run):
    """The last rank alone goes wrong in some forward passes, counted from 1."""

    passes: tuple = ()
    kind: str = "images"

    def meddle(self, task):
        loss, counter = task.loss, itertools.count(1)

        def non_finite_loss(network, batch):
            if next(counter) not in self.passes or self.job.rank < self.job.world_size - 1:
                return loss(network, batch)
            if self.kind == "gradient":
                return loss(lambda images: with_infinite_gradient(network(images)), batch)
            if self.kind == "loss":
                value, measures = loss(network, batch)
                return value + torch.inf, measures
            return loss(network, batch._replace(images=batch.images * FACTORS[self.kind]))

        task.loss = non_finite_loss


# A variance of 1e44 overflows, and BatchNorm then gives finite outputs and an infinite running variance.
FACTORS = {"images": torch.nan, "variance": 1e22}


def with_infinite_gradient(embeddings):
    scaled = embeddings * 1
    scaled.register_hook(lambda grad: grad * torch.inf)
    return scaled


def test_the_run_continues_as_if_a_non_finite_step_had_no_gradient(faces, tmp_path):
    cases = [
        ("images", (1, 4), ["train.zero=0"]),
        ("images", (1, 7), ["train.zero=2", "train.accumulate=2"]),
        ("gradient", (1, 4), ["train.zero=1", "train.optimizer=adamw", "train.lr=1e-3"]),
        ("gradient", (2, 7), ["train.zero=0", "train.accumulate=2", "train.clip=0.5"]),
        ("loss", (1, 4), ["train.zero=2"]),
    ]
    works = [
        NonFinite(configured(faces, tmp_path / str(number), *overrides), passes=passes, kind=kind)
        for number, (kind, passes, overrides) in enumerate(cases)
    ]
    for work, outcome in zip(works, run_all(2, *works), strict=True):
        assert [progress.skipped for progress in outcome.results] == [2, 2]
        assert "Skipped step 4" in outcome.log and "skipped 2 steps in all" in outcome.log
        assert [line["skipped"] for line in metrics(work.config.out)] == [1] * 3 + [2] * 7
        assert_equals_plain_torch(work.config, without=(1, 4))


def test_a_skipped_step_leaves_weights_momentum_and_statistics_as_they_were(faces, tmp_path):
    works = []
    for kind, zero in ("images", 0), ("variance", 0), ("variance", 1), ("gradient", 2):
        config = configured(faces, tmp_path / f"{kind}{zero}", *NOISY, f"train.zero={zero}")
        works += [Run(config, stop_at=2), NonFinite(config, stop_at=1, passes=(1,), kind=kind)]
    for outcome in run_all(1, *works):  # one rank, so that the non-finite statistics are those saved
        outcome.error(Stopped)
    for work in works[::2]:
        torch.testing.assert_close(tensors(work.config.out, 3), tensors(work.config.out, 2), rtol=0, atol=0)


def test_a_streak_stops_all_ranks_and_keeps_the_good_checkpoints(faces, tmp_path):
    settings = "checkpoint.every=1", "checkpoint.keep=2", "train.max_skipped=3"
    streak = configured(faces, tmp_path / "streak", *settings)
    scattered = configured(
        faces, tmp_path / "scattered", *settings, "checkpoint.every=3", "checkpoint.keep=9"
    )
    diverging = configured(faces, tmp_path / "diverging", *NOISY, "train.max_skipped=3", "train.lr=1e30")
    stopped, finished, diverged = run_all(
        2, NonFinite(streak, passes=range(4, 11)), NonFinite(scattered, passes=(2, 3, 5, 6)), Run(diverging)
    )
    assert "3 steps in a row, up to step 6" in stopped.error(SvfaceError)
    assert checkpoints(streak.out) == [2, 3]
    assert [line["loss"] is None for line in metrics(streak.out)] == [False] * 3 + [True] * 3
    assert finished.value.skipped == 4 and checkpoints(scattered.out) == [4, 7, 9, 10]
    assert "Lower train.lr" in diverged.error(SvfaceError)


def test_corrupt_records_are_counted_and_named_and_too_many_stop_all_ranks(tmp_path):
    records = face_records(people=12, shots=2, side=16)
    records[5], records[20] = (2, b"junk"), (-1, records[20][1])
    data = write_records(tmp_path / "data", records)
    lenient, strict = (
        configured(data, tmp_path / name, f"data.max_broken={share}")
        for name, share in [("a", 0.01), ("b", 0.0004)]
    )
    _, finished, stopped, raised = run_all(
        2, Run(lenient, stop_at=3), Run(lenient), Run(strict), Run(configured(data, strict.out))
    )
    assert [progress.broken for progress in finished.results] == [10, 10]  # twice in each of five epochs
    named = sorted((lenient.out / "broken.txt").read_text().splitlines())
    assert len(named) == 2 and "key 20 " in named[0] and "label is -1" in named[0] and "key 5 " in named[1]
    assert "data.max_broken is 0.0004" in stopped.error(InputError) and named[0] in stopped.log
    assert raised.value.broken == 10 and "Resuming" in raised.log


def test_a_stored_count_of_corrupt_records_stops_no_resume_by_itself(faces, tmp_path):
    """The first release stored an outage in that way."""
    one_corrupt = Step({}, True, False, False, True, ["a.jpg: is empty"], seconds=1, seconds_waiting=0)
    progress = Progress(step=100, samples=10_000, broken=5_000)
    health = Health(
        configured(faces, tmp_path, "data.max_broken=0.01"), Schedule(100, 1000, 100_000), Job(), progress
    )
    failures = [health.count(one_corrupt, progress) for _ in range(101)]
    assert failures[:100] == [None] * 100 and "data.max_broken" in str(failures[100])


def test_overflows_of_the_loss_scale_are_no_divergence(faces, tmp_path):
    settings = "train.reduce_dtype=float16", "train.max_skipped=1", "checkpoint.every=1", "checkpoint.keep=99"
    config = configured(faces, tmp_path, *settings, "log.validate_every=2")
    (outcome,) = run_all(2, NonFinite(config, passes=(2, 3), kind="gradient"))
    assert outcome.value.skipped == 0 and "kipped" not in outcome.log
    assert checkpoints(tmp_path) == list(range(1, 11))
    scales = [line["loss_scale"] for line in metrics(tmp_path)]
    assert scales[0] > scales[1] > scales[2]


class SlowData(Run):
    def meddle(self, task):
        batches = task.batches

        def slow_batches(*arguments):
            for batch in batches(*arguments):
                time.sleep(0.2 * (self.job.rank == 1))
                yield batch

        task.batches = slow_batches
        throughput.JUDGED_STEPS, throughput.JUDGED_SECONDS, throughput.MAX_WAIT_SHARE = 2, 0, 0.01


def test_one_rank_that_waits_for_data_raises_the_warning_once(faces, tmp_path):
    (outcome,) = run_all(2, SlowData(configured(faces, tmp_path, "train.steps=5")))
    assert outcome.log.count("waits for data") == 1 and "data.stage" in outcome.log


@pytest.mark.parametrize(
    ("waits", "warns"),
    [
        ([0.11] * 21, True),
        ([0.09] * 100, False),
        ([1] * 20, False),
        ([1] + [0.07] * 20, False),
        ([0] * 99 + [0.2] * 40, True),
    ],
)
def test_the_warning_needs_a_tenth_of_a_whole_stretch(waits, warns, caplog, monkeypatch):
    monkeypatch.setattr(throughput, "log", logging.getLogger("heard"))
    meter = throughput.Throughput(50, "Set data.stage, or raise data.threads.")
    for wait in waits:
        meter.add(Step({}, True, False, False, False, [], seconds=1, seconds_waiting=wait))
    assert ("waits for data" in caplog.text) == warns
    assert meter.report() == pytest.approx({"samples_per_second": 50, "data_wait": sum(waits) / len(waits)})
