"""One trial, on every rank: real steps for their speed, and then a known step for its gradients."""

import itertools
import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...data.loading.loader import Batch, check_decoder
from ...recognize.config import FaceConfig, InitSettings
from ...recognize.resources import cluster_of, explaining_memory
from ...recognize.run import open_task
from ...recognize.task import FaceTask, training_batches
from ...runtime.errors import Stopped, SvfaceError
from ...runtime.hardware.device import usable_cores
from ...runtime.hardware.precision import has_bfloat16, resolve_precision
from ...runtime.job import Job
from ...train.trainer import Step, Trainer
from .. import meters
from .gradients import Gradients
from .trial import Machine, Measurement, Trial

FIRST_STEPS = 2  # they compile, and let cuDNN choose its kernels
WARM_UP_SECONDS = 1.0  # the loader's queue, which those steps let fill, runs down
STRETCH_SECONDS, STRETCHES = 0.5, 8
FEWEST_STRETCHES, MOST_SECONDS = 4, 20  # for slow steps
STEPS_BETWEEN_TRIALS = 10_000
MOST_OVERFLOWS = 24
PROJECTED_ROWS = 16
FIRST_MOMENTS = "momentum_buffer", "exp_avg"


def measure(config: FaceConfig, trial: Trial, job: Job) -> Measurement:
    config = _with_frozen_weights(config.with_values(trial.changes))
    cluster = cluster_of(job)
    task = open_task(config, job)
    with explaining_memory(config, task.dataset.num_classes, job):
        if trial.kept_bits:
            _round_values(task, trial.kept_bits)
        if config.train.compile or config.train.cuda_graphs:
            _keep_random_masks(task.network, config.model.side, job.device)
        if job.device.type == "cpu":  # open_task has done it on a GPU
            job.on_all(lambda: check_decoder(task.dataset, config.data, job, side=config.model.side))
        if task.distillation:
            task.distillation.fill_cache()
        trainer = Trainer(task, config, job)
        known = itertools.cycle(_known_batches(task, config, job))
        rates, waiting = _time_steps(trainer, trial.number) if trial.timed else ([], 0.0)
        peak = max(job.gather(meters.memory(job.device)[1]))
        for _ in range(trainer.is_ahead + trainer.steps_fetched_ahead if trial.timed else 0):
            _step(trainer, known)  # it uses up the batches of the timed steps
        gradients = _gradients(trainer, task, known)
    name = torch.cuda.get_device_name(job.device) if job.device.type == "cuda" else "CPU"
    machine = Machine(cluster, name, has_bfloat16(job.device), usable_cores(), task.dataset.num_classes)
    precision = resolve_precision(config.train.precision, job.device)
    return Measurement(machine, rates, waiting, peak, precision, trainer.engine.mode, gradients)


def _with_frozen_weights(config: FaceConfig) -> FaceConfig:
    """Return a config whose step does the same work but never moves the weights.

    Its first moment gathers bare gradients.
    """
    changes = {
        "train.lr": 0.0,
        "train.weight_decay": 0.0,
        "train.momentum": config.train.momentum or 0.9,
        "train.clip": config.train.clip and 1e30,  # a clip that bites would hide a wrong factor
        "train.steps": 1 << 30,
        "model.dropout": 0.0,  # on a GPU its mask depends on the type
        "data.val": [],
        "resize.sides": [],  # memory and time peak at the full side
        "init": InitSettings(),
    }
    return config.with_values(changes)


def _time_steps(trainer: Trainer, number: int) -> tuple[list[float], float]:
    train, job = trainer.config.train, trainer.job
    start = number * STEPS_BETWEEN_TRIALS * train.batch
    with closing(trainer.task.batches(train.micro_batch(job.world_size), start)) as stream:

        def stretch(steps: int) -> tuple[float, float]:
            """Return the seconds of some steps, the same on all ranks, and those spent waiting for data."""
            began = meters.now(job.device)
            waited = sum(_step(trainer, stream, look_ahead=True).seconds_waiting for _ in range(steps))
            return max(job.gather(meters.now(job.device) - began)), waited

        stretch(FIRST_STEPS)
        warm_up = [stretch(1)[0]]
        while sum(warm_up) < WARM_UP_SECONDS:
            warm_up.append(stretch(1)[0])
        pace = float(np.median(warm_up))
        steps = math.ceil(STRETCH_SECONDS / pace)
        count = min(STRETCHES, max(FEWEST_STRETCHES, int(MOST_SECONDS / pace)))
        seconds, waits = zip(*(stretch(steps) for _ in range(count)), strict=True)
    return [steps * train.batch / each for each in seconds], sum(waits) / sum(seconds)


def _step(trainer: Trainer, stream: Iterator[Batch], look_ahead: bool = False) -> Step:
    with trainer.job.pulse.timed():
        step = trainer.step(stream, look_ahead)
    if step.stop:
        raise Stopped("Stopped in a trial.")
    return step


def _known_batches(task: FaceTask, config: FaceConfig, job: Job) -> list[Batch]:
    """Return one step's batches, decoded by OpenCV in every trial: decoders differ by more than rounding."""
    config, size = config.with_values({"data.loader": "torch"}), config.train.micro_batch(job.world_size)
    with closing(training_batches(config, task.dataset, job, size, 0)) as stream:
        return [next(stream) for _ in range(config.train.accumulate)]


def _gradients(trainer: Trainer, task: FaceTask, known: Iterator[Batch]) -> Gradients:
    """Return the gradients that the optimisers get in a run's first step, retried while it overflows."""
    moments = (table for name, table in task.state().sharded.items() if name in FIRST_MOMENTS)
    head_moment = next(moments, torch.ones(1))  # without a head, a constant that every trial matches
    for _ in range(MOST_OVERFLOWS):
        trainer.progress.step = trainer.progress.samples = 0  # the steps seed all that is random
        if task.classifier:
            task.head.steps = 0
            head_moment.zero_()
        before = _first_moments(trainer)
        step = _step(trainer, known)
        if step.applied:
            beta = trainer.config.train.momentum
            tensors = {
                name: now - beta * before.get(name, 0) for name, now in _first_moments(trainer).items()
            }
            return Gradients(step.measures["loss"], tensors, _projected(head_moment))
        if not step.overflowed:
            break
    raise SvfaceError("The first step's loss or gradients are non-finite. Try train.precision=float32.")


def _first_moments(trainer: Trainer) -> dict[str, np.ndarray]:
    keyed = ((key.partition("/"), value) for key, value in trainer.engine.optimizer_state().items())
    return {name: _projected(value) for (moment, _, name), value in keyed if moment in FIRST_MOMENTS}


def _projected(tensor: Tensor) -> np.ndarray:
    """Return a few random sums of a large tensor's rows, the same sums in every trial."""
    if tensor.ndim > 1 and len(tensor) > PROJECTED_ROWS:
        mix = torch.randn(PROJECTED_ROWS, len(tensor), generator=torch.Generator().manual_seed(0))
        tensor = mix.to(tensor) @ tensor.flatten(1) / PROJECTED_ROWS**0.5
    return tensor.flatten().float().cpu().numpy().copy()


def _round_values(task: FaceTask, bits: int) -> None:
    """Imitate mixed precision in float32, by rounding the weights, the images and every layer's output."""
    dropped = 23 - bits

    def rounded(value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.dtype == torch.float32):
            return value
        integers = value.detach().view(torch.int32) + (1 << dropped - 1)
        return value + ((integers >> dropped << dropped).view(torch.float32) - value.detach())

    with torch.no_grad():
        for weight in *task.network.parameters(), *(task.head.parameters() if task.classifier else ()):
            weight.copy_(rounded(weight))
    task.network.register_forward_pre_hook(lambda _, inputs: tuple(map(rounded, inputs)))
    for module in task.network.modules():
        if not any(module.children()):
            module.register_forward_hook(lambda _, __, output: rounded(output))


def _keep_random_masks(network: nn.Module, side: int, device: torch.device) -> None:
    """Make compiled code draw eager code's random numbers, if the network draws any.

    The switch is part of the cache's key, so it stays off where it can: the run then finds its kernels ready.
    """
    from torch._inductor import config

    images = torch.randn(8, 3, side, side, device=device)
    with torch.no_grad():
        config.fallback_random = not torch.equal(network(images), network(images))
