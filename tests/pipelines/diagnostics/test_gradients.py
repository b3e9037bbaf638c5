"""The check of a candidate's gradients, on real steps of a BatchNorm network."""

import pytest
import torch
import torch.distributed as dist

from support.datasets import recordio_set
from support.footprints import face_config
from support.ranks import on_ranks
from svface.pipelines.diagnostics.tune import measure
from svface.pipelines.diagnostics.tune.candidates import PLAIN
from svface.pipelines.diagnostics.tune.gradients import KEPT_BITS, departure
from svface.pipelines.diagnostics.tune.search import tune
from svface.pipelines.diagnostics.tune.trial import Trial
from svface.pipelines.runtime.job import Job
from svface.pipelines.train import trainer
from svface.pipelines.train.engine import loss_scale

SETTINGS = "model.name=small", "model.side=32", "model.dim=32", "model.dropout=0.4", "train.batch=32"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    faces = recordio_set(tmp_path_factory.mktemp("faces"), people=80, shots=1)
    return face_config(f"data.train={faces}", "data.loader=torch", "head.sample_rate=0.5", *SETTINGS)


def quick(config):
    """In a rank's own process: a function that runs trials with hardly any timed steps."""
    measure.WARM_UP_SECONDS, measure.STRETCH_SECONDS, measure.STRETCHES = 0, 1e-6, 2
    job = Job(dist.get_rank(), dist.get_world_size(), torch.device("cpu"))
    return lambda trial, *_: measure.measure(config, trial, job)


def with_fault(fault):
    """From now on, `fault` gets the task of each trial that has channels last."""
    open_task = measure.open_task

    def open_faulty(config, job):
        task = open_task(config, job)
        if config.train.channels_last:
            fault(task)
        return task

    measure.open_task = open_faulty
    return lambda: setattr(measure, "open_task", open_task)


def times(factor, parameters):
    for parameter in parameters:
        parameter.register_hook(lambda gradient: gradient * factor)


def right_paths_pass(config):
    run = quick(config)
    plain = run(Trial(PLAIN, timed=False)).gradients
    rounded = {name: run(Trial(PLAIN, 0, False, bits)).gradients for name, bits in KEPT_BITS.items()}
    loss_scale.INITIAL_SCALE = 2.0**24  # so that float16 overflows, with and without timed steps before
    trainer.reads_late = lambda settings, _: not settings.zero  # as on a GPU
    cases = [
        ({"train.zero": 2, "train.reduce_dtype": "bfloat16", "head.workspace_mb": 0}, None),
        ({"train.precision": "float16"}, "float16"),
        ({"train.precision": "bfloat16", "train.zero": 1}, "bfloat16"),
    ]
    for changes, precision in cases:
        found = run(Trial(changes, number=3)).gradients
        if dist.get_rank() == 0:
            assert not departure(found, plain, rounded.get(precision)), changes
    if dist.get_rank() == 0:  # the yardstick is needed, and is about as far off as real bfloat16
        assert departure(found, plain)
        assert 0.5 < found.gap(plain) / rounded["bfloat16"].gap(plain) < 2


def test_right_paths_pass_on_two_ranks(config):
    on_ranks(2, right_paths_pass, config)


def faults_show(config):
    run = quick(config)
    plain, rounded = (run(Trial(PLAIN, 0, False, bits)).gradients for bits in (None, KEPT_BITS["bfloat16"]))
    faults = {
        "times as long": lambda task: times(0.85, task.network.parameters()),
        "gradient of 0.weight is 100% off": lambda task: times(0, [task.network[0].weight]),
        "its loss is": lambda task: task.head.register_forward_hook(lambda _, __, loss: loss + 1),
        "gradient of": lambda task: task.network.register_forward_hook(
            lambda _, __, output: output.detach() + (output - output.detach()).roll(1, 0)
        ),
    }
    for cause, fault in faults.items():
        undo = with_fault(fault)
        found = run(Trial({"train.precision": "bfloat16"}, timed=False)).gradients
        assert cause in (departure(found, plain, rounded) or ""), cause
        undo()
    assert "nan" in departure(plain._replace(head=plain.head * torch.nan), plain, rounded)


def test_faults_show_through_the_noise_of_bfloat16(config):
    on_ranks(1, faults_show, config)


def drops_the_wrong_candidate(config):
    run = quick(config)

    def faster_with_channels_last(trial, _):
        return run(trial)._replace(rates=[2.0 if trial.changes.get("train.channels_last") else 1.0])

    given = {"train.precision", "train.compile", "data.loader", "data.threads"}
    assert tune(config, given, 600, 1, faster_with_channels_last).overrides == ["train.channels_last=true"]
    with_fault(lambda task: times(1.1, [task.network[3].weight]))
    result = tune(config, given, 600, 1, faster_with_channels_last)
    assert not result.overrides and [row.verdict for row in result.trials] == ["untuned", "wrong"]
    assert result.trials[1].detail.startswith("the gradient of 3.weight is 10% off")


def test_a_faster_candidate_is_dropped_if_one_layer_is_wrong(config):
    train = config.train.model_copy(update={"channels_last": False})
    on_ranks(1, drops_the_wrong_candidate, config.model_copy(update={"train": train}))
