"""A run that is stopped or killed resumes as if it had not been, on any number of ranks."""

import itertools
import os
import shutil
import signal
import sys
from dataclasses import dataclass

import torch
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from support.training import (
    NOISY,
    Load,
    Run,
    assert_equals_plain_torch,
    assert_identical,
    checkpoints,
    configured,
    metrics,
    run_all,
    tensors,
)
from svface.pipelines.runtime.errors import Stopped


def test_a_stopped_run_ends_bit_for_bit_like_an_undisturbed_one(faces, tmp_path):
    recipes = [
        ["train.zero=0", "loss.t_ramp=8", "data.loader=dali"],
        ["train.zero=1", "train.accumulate=2", "train.precision=bfloat16", "train.clip=1"],
        ["train.zero=2", "train.accumulate=2", "train.optimizer=adamw"],
        ["train.zero=0", "train.optimizer=adamw", "loss.margin=sphere", "loss.m=4"],
        [
            "loss.margin=adaface",
            "loss.filter=0.4",
            "data.augment.blackout=0.3",
            "data.augment.low_resolution=0.3",
        ],
    ]
    works = []
    for number, recipe in enumerate(recipes):
        whole, cut = (configured(faces, tmp_path / f"{kind}{number}", *NOISY, *recipe) for kind in "wc")
        works += [Run(whole), Run(cut, stop_at=1), Run(cut, stop_at=5), Run(cut)]
    outcomes = run_all(2, *works)
    for number in range(len(recipes)):
        whole, _, second, last = outcomes[4 * number : 4 * number + 4]
        assert "saved at step 6 of 10" in second.error(Stopped)
        assert "Resuming from step 6" in last.log and last.value == whole.value
        assert_identical(tmp_path / f"c{number}", tmp_path / f"w{number}")


def test_saving_and_validating_change_nothing(faces, pairs, tmp_path):
    often = f"data.val={pairs}", "log.validate_every=1", "checkpoint.every=1"
    quiet, busy = configured(faces, tmp_path / "a", *NOISY), configured(faces, tmp_path / "b", *NOISY, *often)
    assert [bool(outcome.value.val) for outcome in run_all(2, Run(quiet), Run(busy))] == [False, True]
    torch.testing.assert_close(tensors(busy.out), tensors(quiet.out), rtol=0, atol=0)


def test_ranks_zero_stage_and_accumulation_may_change_at_every_resume(faces, tmp_path):
    """Any sample repeated or skipped, or any momentum or schedule lost, would part it from the plain loop."""
    recipes = {"sgd": [], "adamw": ["train.optimizer=adamw", "train.lr=1e-3"]}
    legs = [
        (2, 3, ["train.zero=1"]),
        (3, 2, ["train.zero=2", "train.accumulate=2"]),
        (1, 2, []),
        (2, None, ["train.zero=2"]),
    ]
    for ranks, steps, layout in legs:
        configs = [configured(faces, tmp_path / name, *recipe, *layout) for name, recipe in recipes.items()]
        outcomes = run_all(ranks, *(Run(config, steps) for config in configs))
        assert all(outcome.error(Stopped) if steps else outcome.value for outcome in outcomes)
    for config in configs:
        assert checkpoints(config.out) == [5, 7, 10]
        assert_equals_plain_torch(config)


def test_adafaces_statistics_carry_over_to_any_number_of_ranks(faces, tmp_path):
    config = configured(faces, tmp_path / "cut", "loss.margin=adaface")
    run_all(2, Run(config, stop_at=4))
    saved = {name: value for name, value in tensors(config.out).items() if "margin/" in name}
    assert saved["shared/margin/norm_mean"] != 20 and saved["shared/margin/norm_std"] < 100
    for ranks in 1, 3:
        (loaded,) = run_all(ranks, Load(config))
        assert all(torch.equal(loaded.value[name], value) for name, value in saved.items())


def test_rows_that_lag_under_sampling_carry_over_to_other_ranks(faces, tmp_path):
    config = configured(faces, tmp_path, "head.sample_rate=0.2", "train.schedule=constant")
    run_all(2, Run(config, stop_at=6))
    saved = tensors(tmp_path)
    weight, momentum = saved["rows/weight"].double(), saved["rows/momentum_buffer"].double()
    assert saved["rows/last"].min() < 5
    for step in range(6):  # what dense SGD did meanwhile to a row with no gradient
        idle = saved["rows/last"] <= step
        momentum[idle] = 0.9 * momentum[idle] + 0.01 * weight[idle]
        weight[idle] -= 0.002 * momentum[idle]

    loaded, finished = run_all(3, Load(config), Run(config))
    for name, expected in {"weight": weight, "momentum_buffer": momentum}.items():
        torch.testing.assert_close(loaded.value[f"rows/{name}"], expected.float())
    assert finished.value.step == 10 and [line["step"] for line in metrics(tmp_path)] == list(range(1, 11))


@dataclass
class Killed(Run):
    """Rank 0 gets SIGKILL just before its nth operation on the run folder."""

    operation: int = 0

    def meddle(self, task):
        counter = itertools.count()

        def count(event, arguments):
            changes = event in ("os.mkdir", "os.rename", "os.chmod", "os.truncate", "os.remove", "os.rmdir")
            if changes and next(counter) == self.operation:
                os.kill(os.getpid(), signal.SIGKILL)

        if self.job.is_main:
            sys.addaudithook(count)


def test_sigkill_at_each_stage_of_a_save_loses_nothing(faces, tmp_path):
    settings = *NOISY, "train.steps=4", "checkpoint.every=2", "checkpoint.keep=1"
    whole, begun = (configured(faces, tmp_path / name, *settings) for name in ("whole", "begun"))
    run_all(2, Run(whole), Run(begun, stop_at=2))

    killed = []
    for operation in itertools.count(step=2):
        config = configured(faces, shutil.copytree(begun.out, tmp_path / str(operation)), *settings)
        try:
            run_all(2, Killed(config, operation=operation))
        except (ProcessExitedException, ProcessRaisedException):
            killed.append(config)
        else:
            break
    left = {tuple(checkpoints(config.out)) for config in killed}
    assert {(2,), (".step-000000004.partial", 2), (".step-000000002.partial", 4)} <= left

    assert all(outcome.value for outcome in run_all(2, *map(Run, killed)))
    for config in killed:
        assert_identical(config.out, whole.out)
        assert checkpoints(config.out) == [4]
