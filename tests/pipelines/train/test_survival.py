"""However a run ends, if its weights are healthy and it can write, it saves first."""

import itertools
import json
import os
import signal
import time
from dataclasses import dataclass

import pytest
import torch.distributed as dist

from support.training import (
    NOISY,
    Run,
    assert_identical,
    checkpoints,
    configured,
    folder_at,
    metrics,
    run_all,
)
from svface.pipelines.recognize.run import train_faces
from svface.pipelines.runtime.errors import FailedElsewhere, InputError, Outage, Stopped
from svface.pipelines.runtime.job import Job
from svface.pipelines.train import loop

SETTINGS = *NOISY, "train.steps=6", "train.accumulate=2", "log.validate_every=3"


@pytest.fixture(scope="module")
def config_in(faces, pairs):
    return lambda out, *overrides: configured(faces, out, *SETTINGS, f"data.val={pairs}", *overrides)


@pytest.fixture(scope="module")
def whole(config_in, tmp_path_factory):
    run_all(2, Run(config := config_in(tmp_path_factory.mktemp("whole"))))
    return config.out


def progress_at(run, step):
    return json.loads((folder_at(run, step) / "manifest.json").read_text())["progress"]


@dataclass
class Failing(Run):
    """On the last rank alone, a method of the task raises when it is called, or asked, for the nth time."""

    method: str = "batches"
    nth: int = 1
    error: Exception | None = None

    def __call__(self, job):
        try:
            return super().__call__(job)
        except ZeroDivisionError as error:
            return error

    def meddle(self, task):
        original, counter = getattr(task, self.method), itertools.count(1)

        def count():
            if next(counter) == self.nth and self.job.rank == self.job.world_size - 1:
                raise self.error

        def batches(*arguments):
            for batch in original(*arguments):
                count()
                yield batch

        setattr(
            task, self.method, batches if self.method == "batches" else lambda *a: count() or original(*a)
        )


def test_what_ends_one_ranks_data_or_validation_ends_all_after_a_save(config_in, whole, tmp_path):
    cases = [
        ("batches", 1, Outage("faces: away."), []),
        ("batches", 6, Outage("faces: away."), [2]),  # the second micro-batch of step 3
        ("batches", 7, InputError("faces: nothing valid."), [3]),  # with a validation due
        ("batches", 9, ZeroDivisionError(), [3, 4]),
        ("validate", 1, ZeroDivisionError(), [3]),
        ("validate", 2, Stopped("Stopped in validation."), [3, 6]),
    ]
    works = [Failing(config_in(tmp_path / str(n)), None, *case[:3]) for n, case in enumerate(cases)]
    for (_, _, error, saved), work, outcome in zip(cases, works, run_all(2, *works), strict=True):
        expected = [FailedElsewhere if type(error) is ZeroDivisionError else type(error), type(error)]
        assert list(map(type, outcome.results)) == expected
        assert (
            checkpoints(work.config.out) if saved else list(work.config.out.glob("checkpoints/*"))
        ) == saved
    run_all(2, *(Run(work.config) for work in works))
    for work in works:
        assert_identical(work.config.out, whole)
        assert progress_at(work.config.out, 6) == progress_at(whole, 6)


def test_a_lone_rank_that_fails_inside_a_step_saves_the_one_before(config_in, tmp_path):
    whole, cut = config_in(tmp_path / "whole"), config_in(tmp_path / "cut")
    _, failed, resumed = run_all(1, Run(whole), Failing(cut, None, "loss", 4, ZeroDivisionError()), Run(cut))
    assert type(failed.results[0]) is ZeroDivisionError and "Resuming from step 1" in resumed.log
    assert_identical(cut.out, whole.out)


class WaitingForItsCheckpoint(Run):
    def meddle(self, task):
        validate = task.validate

        def validate_once_saved(final):
            deadline = time.monotonic() + 60
            while not folder_at(self.config.out, task.head.steps).exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)
            return validate(final)

        task.validate = validate_once_saved


def test_neither_a_due_checkpoint_nor_a_stop_waits_for_validation(config_in, whole, tmp_path):
    due, stopped = config_in(tmp_path / "due", "checkpoint.every=3"), config_in(tmp_path / "stopped")
    _, outcome = run_all(2, WaitingForItsCheckpoint(due), Failing(stopped, 3, "validate", 1, InputError()))
    assert progress_at(due.out, 3)["val"] == metrics(whole)[2]["val"]
    assert "saved at step 3" in outcome.error(Stopped)
    run_all(2, Run(stopped))
    assert_identical(stopped.out, whole)


@dataclass
class AsACaller:
    """It returns what the process was like before and after."""

    config: object
    leaves_group: bool = False

    def __call__(self, job):
        if self.leaves_group:
            dist.destroy_process_group()
        before = self.state()
        train_faces(self.config)
        states = before, self.state()
        if self.leaves_group:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return states

    def state(self):
        groups = list(map(id, dist.distributed_c10d._world.pg_map))
        return dict(os.environ), groups, [str(signal.getsignal(number)) for number in signal.valid_signals()]


def test_train_faces_joins_its_callers_group_and_leaves_the_process_as_it_was(config_in, whole, tmp_path):
    joined, alone = AsACaller(config_in(tmp_path / "joined")), AsACaller(config_in(tmp_path / "alone"), True)
    for outcome in *run_all(2, joined), *run_all(1, alone, alone):
        assert all(before == after for before, after in outcome.results)
    assert_identical(joined.config.out, whole)
    with pytest.raises(InputError, match="is rank 1 of 2, and this process is not in"):
        train_faces(joined.config, Job(1, 2))


class Interrupted(Run):
    def __call__(self, job):
        after = loop._Loop._after

        def interrupt(self, step):
            after(self, step)
            signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(loop._Loop, "_after", interrupt)
            train_faces(self.config)


def test_ctrl_c_in_a_callers_program_comes_through_after_a_save(config_in, tmp_path):
    run_all(1, Interrupted(config_in(tmp_path)))
    assert checkpoints(tmp_path) == [2]
