"""The sharded head of a run, with its optimiser and its part of a checkpoint."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

import partial_fc
from partial_fc.check import check_kernels
from partial_fc.margin_call import state_of

from ..checkpoints.checkpoint import TaskState
from ..data.dataset import Dataset
from ..runtime.errors import SvfaceError
from ..runtime.hardware.precision import compute_dtype
from ..runtime.job import Job
from ..train.settings import TrainSettings, in_steps
from .config import FaceConfig

log = logging.getLogger(__name__)

SHARED_STATE = ("ring", "clock")


class Classifier:
    """A run's `PartialFC` head and its fused optimiser, built from the config."""

    def __init__(self, config: FaceConfig, dataset: Dataset, loss: partial_fc.Loss, job: Job) -> None:
        self._config, self._job = config, job
        self._dtype = compute_dtype(config.train.precision, job.device)
        self.head = partial_fc.PartialFC(
            dataset.num_classes,
            config.model.dim,
            loss,
            config.head.sample_rate,
            compute_dtype=self._dtype,
            state_dtype=getattr(torch, config.head.state_dtype),
            workspace_mb=config.head.workspace_mb,
            device=job.device,
            seed=config.seed,
            kernels=config.head.kernels,
        )
        self.optimizer = _head_optimizer(self.head, config.train)

    def adopt(self, config: FaceConfig) -> None:
        """Apply `loss.fixed` and `loss.straight_through` as settled against the run's checkpoint."""
        self.head.loss = replace(self.head.loss, fixed=bool(config.loss.fixed))
        margin, chosen = self.head.loss.margin, bool(config.loss.straight_through)
        if isinstance(margin, partial_fc.AdaFace) and config.loss.margin == "adaface":
            margin.straight_through = chosen
        if not isinstance(margin, partial_fc.Arc) or margin.straight_through == chosen:
            return
        self.head.loss = replace(self.head.loss, margin=replace(margin, straight_through=chosen))
        if chosen:
            log.info("ArcFace is straight-through, as in arcface_torch.")
        else:
            log.warning(
                "This run began before loss.straight_through existed, so it resumes without it, as it was. "
                "To switch it on, add 'checkpoint.allow=[loss.straight_through]'."
            )

    def follow_schedule(self, length: int, lead: float) -> None:
        """Fit the ramp of t to a schedule of `length` steps, whose clock is `lead` steps ahead."""
        self.head.schedule_lead = lead
        if (ramp := in_steps(self._config.loss.t_ramp, length)) != self.head.loss.t_ramp:
            self.head.loss = replace(self.head.loss, t_ramp=ramp)

    def check_device(self) -> None:
        """Compare the head's kernels on this rank's device with the reference."""
        kernels, job = self._config.head.kernels, self._job
        try:
            check_kernels(job.device, self._dtype, kernels, self.head.state_dtype)
        except Exception as error:  # also a kernel that does not compile on this machine
            remedy = "Set head.kernels=torch to use the plain path."
            if kernels == "torch":
                remedy = "Check the GPU and its driver."
            raise SvfaceError(f"The head failed its check on rank {job.rank}: {error}. {remedy}") from error

    def loss(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        loss = self.head(embeddings, labels)
        assert self.head.stats is not None
        return loss, self.head.stats._asdict()

    def state(self) -> TaskState:
        """Return the live tensors that a checkpoint saves, and that loading fills in place."""
        tables = dict(self._optimizer_state(), weight=self.head.weight.detach())
        shared = {name: tables.pop(name) for name in SHARED_STATE if name in tables}
        shared |= {"steps": torch.tensor(self.head.steps), **self._margin_state()}
        return TaskState(shared, self.head.classes, tables)

    def restore(self, shared: dict[str, Tensor], resharded: bool) -> None:
        """Load the state that all ranks share, once the rows have been filled."""
        self.head.steps = int(shared["steps"])
        for name in shared.keys() & SHARED_STATE:
            self._optimizer_state()[name].copy_(shared[name])
        for name, buffer in self._margin_state().items():
            if name in shared and shared[name].shape == buffer.shape:
                buffer.copy_(shared[name])
            else:
                log.warning("The checkpoint has no %s of this shape, so that starts anew.", name)
        if resharded:  # the sweep that bounds a row's lag follows the old shards
            self.optimizer.catch_up()

    def _margin_state(self) -> dict[str, Tensor]:
        return {f"margin/{name}": buffer for name, buffer in state_of(self.head.loss.margin).items()}

    def _optimizer_state(self) -> dict[str, Tensor]:
        return self.optimizer.state[self.head.weight]


def _head_optimizer(head: partial_fc.PartialFC, settings: TrainSettings) -> partial_fc.SGD | partial_fc.AdamW:
    if settings.optimizer != "sgd":
        return partial_fc.AdamW(
            head, settings.lr, (settings.momentum, 0.999), weight_decay=settings.weight_decay
        )
    return partial_fc.SGD(head, settings.lr, settings.momentum, settings.weight_decay)
