"""On a GPU the host reads a step's flags after it has launched the next. Here a CPU does the same."""

import itertools
import traceback
from contextlib import closing
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from support.training import NOISY, Run, assert_identical, checkpoints, configured, metrics, run_all, tensors
from svface.pipelines.recognize.run import open_task
from svface.pipelines.runtime.errors import InputError, Outage, Stopped, SvfaceError
from svface.pipelines.runtime.job import Job
from svface.pipelines.train import trainer
from svface.pipelines.train.caller import borrowed_process
from svface.pipelines.train.engine import loss_scale
from svface.pipelines.train.trainer import Trainer

SELDOM = *NOISY, "log.every=5", "train.steps=12"
READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "nonzero"}


def late(flag=True):
    return mock.patch.object(trainer, "reads_late", lambda *_: flag)


@dataclass
class Troubled(Run):
    """The last rank has trouble in some steps of this attempt, counted from 1."""

    late: bool = True
    non_finite: tuple = ()
    corrupt: int = 0
    no_batch: int = 0
    crash: int = 0

    def __call__(self, job):
        with late(self.late), mock.patch.multiple(loss_scale, INITIAL_SCALE=2.0**16, GROWTH_INTERVAL=2):
            return super().__call__(job)

    def meddle(self, task):
        if self.job.rank < self.job.world_size - 1:
            return
        batches, loss, steps = task.batches, task.loss, itertools.count(1)

        def troubled_batches(*arguments):
            with closing(batches(*arguments)) as stream:
                for step, batch in enumerate(stream, 1):
                    if step == self.no_batch:
                        raise Outage("The data is away.")
                    images = batch.images * (torch.nan if step in self.non_finite else 1)
                    yield batch._replace(images=images, broken=["a.jpg: is empty"] * (step == self.corrupt))

        def troubled_loss(network, batch):
            result = loss(network, batch)
            if next(steps) == self.crash:
                raise SvfaceError("The teacher has failed.")
            return result

        task.batches, task.loss = troubled_batches, troubled_loss


def test_reading_late_changes_no_bit_through_skips_overflows_and_stops(faces, tmp_path):
    recipes = [
        ["train.precision=float16", "checkpoint.every=7"],
        ["train.optimizer=muon", "train.lr=1e-3", "model.dim=16"],
    ]
    works = []
    for number, recipe in enumerate(recipes):
        at_once, later = (configured(faces, tmp_path / f"{name}{number}", *SELDOM, *recipe) for name in "ab")
        works += [
            Troubled(at_once, late=False, non_finite=(1, 7, 8)),
            Troubled(later, stop_at=5, non_finite=(1,)),
            Troubled(later, non_finite=(2, 3)),
        ]
    outcomes = run_all(2, *works)
    for first in 0, 3:
        whole, stopped, resumed = outcomes[first : first + 3]
        assert "saved at step 5" in stopped.error(Stopped)
        assert whole.value.skipped == resumed.value.skipped == 3
        assert_identical(works[first].config.out, works[first + 1].config.out)
        assert all(value.isfinite().all() for value in tensors(works[first].config.out).values())
    assert metrics(works[0].config.out)[-1]["loss_scale"] < 2**16


def test_each_way_of_ending_saves_a_step_that_resumes_exactly(faces, tmp_path):
    whole = configured(faces, tmp_path / "whole", *SELDOM)
    cases = [
        ({"stop_at": 2}, Stopped, 3),  # the step that is already launched is finished too
        ({"stop_at": 5}, Stopped, 5),  # a logged step is waited for
        ({"no_batch": 4}, Outage, 3),
    ]
    works = [Troubled(whole, late=False)]
    for number, (trouble, _, _) in enumerate(cases):
        config = configured(faces, tmp_path / str(number), *SELDOM)
        works += [Troubled(config, **trouble), Troubled(config)]
    outcomes = run_all(2, *works)
    for (_, kind, step), work, ended in zip(cases, works[1::2], outcomes[1::2], strict=True):
        assert f"saved at step {step} of 12" in ended.error(kind)
        assert_identical(whole.out, work.config.out)


def test_failures_count_every_step_that_was_taken(faces, tmp_path):
    whole, crashed = (configured(faces, tmp_path / name, *SELDOM) for name in "ab")
    strict = configured(faces, tmp_path / "c", *SELDOM, "data.max_broken=0")
    streak = configured(faces, tmp_path / "d", *SELDOM, "train.max_skipped=2")
    _, crash, resumed, corrupt, diverged = run_all(
        1,
        Troubled(whole, late=False),
        Troubled(crashed, crash=3),
        Troubled(crashed),
        Troubled(strict, corrupt=4),
        Troubled(streak, non_finite=(2, 3)),
    )
    assert "teacher" in crash.error(SvfaceError) and "Resuming from step 2" in resumed.log
    assert_identical(whole.out, crashed.out)
    assert "data.max_broken" in corrupt.error(InputError)
    assert checkpoints(strict.out) == [line["step"] for line in metrics(strict.out)] == [5]
    assert "2 steps in a row, up to step 3" in diverged.error(SvfaceError)
    assert not list(streak.out.glob("checkpoints/step-*"))


class Waits(TorchFunctionMode):
    """Notes each update and each read by the host, but for those of the head, whose own test counts them."""

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name.startswith("_fused_"):
            self.events.append("update")
        elif name in READS:
            callers = traceback.extract_stack()
            if not any("partial_fc" in frame.filename for frame in callers):
                self.events.append(f"read in {callers[-2].filename.rpartition('/')[2]}")
        return function(*args, **kwargs or {})


@dataclass
class CountedWaits:
    config: object

    def __call__(self, job):
        task = open_task(self.config, job)
        with late(), closing(Trainer(task, self.config, job)) as steps, closing(task.batches(6, 0)) as stream:
            batches = iter(list(itertools.islice(stream, 20)))
            steps.step(batches)
            with Waits() as waits:
                for look_ahead in True, True, False:
                    steps.step(batches, look_ahead)
        return waits.events


def test_the_host_waits_once_a_step_and_only_with_the_next_step_queued(faces, tmp_path):
    recipes = [
        ["train.reduce_dtype=float16", "train.clip=5"],
        ["train.optimizer=adamw"],
        ["train.optimizer=muon", "model.dim=16"],
    ]
    configs = [configured(faces, tmp_path, *NOISY, "train.accumulate=2", *each) for each in recipes]
    read = "read in transfer.py"
    for outcome in run_all(2, *map(CountedWaits, configs)):
        assert outcome.value == ["update", "update", read, "update", read, read]


@pytest.mark.parametrize(
    ("device", "zero", "expected"), [("cuda", 0, True), ("cuda", 1, False), ("cpu", 0, False)]
)
def test_flags_are_read_late_on_a_gpu_under_zero_0(faces, device, zero, expected):
    settings = configured(faces, "-", f"train.zero={zero}").train
    assert trainer.reads_late(settings, Job(device=torch.device(device))) == expected


@pytest.mark.gpu
def test_a_step_on_a_gpu_never_synchronises(faces, tmp_path):
    """torch does not count the wait for one earlier event, with which the flags are read."""
    config = configured(faces, tmp_path, *NOISY, "train.precision=float16", "train.clip=5")
    job = Job(device=torch.device("cuda", 0))
    with borrowed_process(job):
        task = open_task(config, job)
        with closing(Trainer(task, config, job)) as steps, closing(task.batches(12, 0)) as stream:
            batches = iter(list(itertools.islice(stream, 10)))
            steps.step(batches)
            torch.cuda.set_sync_debug_mode("error")
            try:
                taken = [steps.step(batches, look_ahead=True) for _ in range(9)]
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert taken[-1].applied and steps.intact
