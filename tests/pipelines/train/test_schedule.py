import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from svface.pipelines.train.settings import TrainSettings


def rates(total, **settings):
    return [TrainSettings(**settings).learning_rate(step, total) for step in range(total)]


def torch_rates(total, scheduler, *arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    schedule, found = scheduler(optimizer, *arguments), []
    for _ in range(total):
        found.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    return found


@given(
    st.integers(1, 60),
    st.integers(0, 10),
    st.sampled_from([0.5, 1, 2]),
    st.sets(st.integers(11, 70), min_size=1),
)
def test_after_the_warm_up_each_schedule_is_torchs(falling, warmup, power, milestones):
    def after_warm_up(**settings):
        return pytest.approx(rates(warmup + falling, warmup=warmup, **settings)[warmup:])

    later = [milestone - warmup for milestone in milestones]
    assert torch_rates(falling, lr_scheduler.PolynomialLR, falling, power) == after_warm_up(power=power)
    assert torch_rates(falling, lr_scheduler.CosineAnnealingLR, falling) == after_warm_up(schedule="cosine")
    assert torch_rates(falling, lr_scheduler.MultiStepLR, later, 0.3) == after_warm_up(
        schedule="step", milestones=sorted(milestones), gamma=0.3
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"warmup": 4}, [2, 4, 6, 8, 8, 6, 4, 2]),
        ({"warmup": 0.25, "schedule": "constant"}, [4, 8, 8, 8, 8, 8, 8, 8]),
        ({"warmup": 8}, [1, 2, 3, 4, 5, 6, 7, 8]),
        ({"warmup": 16}, [0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4]),
        ({"schedule": "step", "milestones": [0.5, 6], "gamma": 0.5}, [8, 8, 8, 8, 4, 4, 2, 2]),
    ],
)
def test_worked_schedules(settings, expected):
    assert rates(8, lr=8, **settings) == pytest.approx(expected)


@pytest.mark.quick
def test_steps_override_epochs_and_a_last_part_of_a_batch_counts():
    assert TrainSettings(batch=10, epochs=2.5).total_steps(101) == 26
    assert TrainSettings(batch=10, epochs=2.5, steps=7).total_steps(101) == 7
