"""DeepSpeed around a network: data parallelism, ZeRO, loss scaling, gradient accumulation and clipping."""

import logging
import os
import sys
import warnings
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...models.backbones.block import recompute_blocks
from ...runtime.hardware.machine import keep_freed_memory
from ...runtime.hardware.precision import compute_dtype
from ...runtime.job import Job
from ..settings import TrainSettings
from .buffer_backup import BufferBackup
from .forward_pass import ForwardPass, Mode
from .gradient_buckets import GradientBuckets, bucket_bytes
from .loss_scale import KEYS as LOSS_SCALE_KEYS
from .loss_scale import LossScale
from .muon import Muon

log = logging.getLogger(__name__)

MOMENTS = {"sgd": ("momentum_buffer",), **dict.fromkeys(("adamw", "muon"), ("exp_avg", "exp_avg_sq"))}
ZERO_COMMUNICATION = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


class Engine:
    """Trains a network on DeepSpeed. Call it like the network.

    A step is `train.accumulate` calls of `backward`, then `clip` and `step`.
    Its flags are tensors on the device. Under ZeRO 0 nothing in a step makes the host wait for them.
    """

    def __init__(
        self, network: nn.Module, settings: TrainSettings, job: Job, sides: Sequence[int] = ()
    ) -> None:
        """The first call also compiles for images of the other `sides` that are to come."""
        if job.world_size == 1:  # it exchanges nothing
            settings = settings.model_copy(update={"reduce_dtype": "float32"})
        self._settings, self._job, self._frozen = settings, job, False
        self.overflowed = self._flag(False)
        """The last step was skipped only because the loss scale was too high. The same on all ranks."""
        if settings.recompute and not recompute_blocks(network):
            log.warning("train.recompute: this network has no blocks to recompute, so it has no effect.")
        self._forward = ForwardPass(network, settings, job, sides)
        self._parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        parameters = list(self._parameters.values())
        self._optimizer = _optimizer(parameters, settings)
        self._deepspeed, self._engine = _initialize(self._forward, self._optimizer, settings, job)

        reduce_dtype = getattr(torch, settings.reduce_dtype)
        scaled = torch.float16 in (reduce_dtype, compute_dtype(settings.precision, job.device))
        self._scale = LossScale(job.device) if scaled else None
        self._buckets = None
        if not settings.zero:  # the later stages keep the weights flat, and reduce gradients themselves
            network.to(memory_format=self._forward.layout)
            self._engine.enable_backward_allreduce = False
            self._buckets = GradientBuckets(parameters, reduce_dtype, job)

        self._buffers = BufferBackup(list(network.buffers()))
        self._statistics = [buffer for buffer in self._buffers.live if buffer.is_floating_point()]
        self._before_backward = BufferBackup(self._buffers.live if settings.recompute else [])
        self._finite: list[Tensor] = []  # one flag for each forward pass of this step
        if job.device.type == "cpu":
            keep_freed_memory(True)

    @property
    def loss_scale(self) -> Tensor | None:
        return self._scale.value if self._scale else None

    @property
    def mode(self) -> Mode:
        """How the network really runs, which is known after the first step."""
        return self._forward.mode

    def __call__(self, *inputs: Any) -> Any:
        with torch.set_grad_enabled(not self._frozen):
            outputs = self._engine(*inputs)
        return self._scale.attach(outputs) if self._scale else outputs

    def freeze(self, frozen: bool) -> None:
        """Freeze or thaw the network between steps. Frozen, it is in evaluation mode and does not change."""
        if frozen != self._frozen:
            self._frozen = frozen
            self._forward.train(not frozen)

    def backward(self, loss: Tensor) -> None:
        if self._frozen:
            (loss / self._settings.accumulate).backward()
            self._finite.append(loss.isfinite())
            return
        # A non-finite value on any rank must reach the gradients, which decide whether all skip the step.
        # A running variance can overflow while the loss stays finite.
        self._finite.append(loss.isfinite() & nn.utils.get_total_norm(self._statistics, 1).isfinite())
        loss = loss * torch.where(self._finite[-1], 1.0, torch.nan)
        if self._scale and self._settings.zero:
            # ZeRO must know the scale to take it out again, and would also put it on the whole loss.
            self._engine.optimizer.override_loss_scale(self._scale.value.item())
            loss = loss / self._scale.value
        first, last = len(self._finite) == 1, self._engine.is_gradient_accumulation_boundary()
        self._before_backward.save()  # recomputed blocks would count the batch twice
        with self._buckets.collecting(first, last) if self._buckets else nullcontext():
            self._engine.backward(loss)
        self._before_backward.restore()
        if not last:
            self._engine.step()  # it only counts the micro-batch

    def clip(self) -> Tensor:
        """Unscale and clip the gradients, and return whether any is non-finite, with no host sync."""
        if self._frozen:
            return self.diverged()
        if not self._buckets:  # the later ZeRO stages check and clip their shards in `step`
            return self._flag(False)
        self._buckets.wait()
        scale, limit = self._scale.value if self._scale else 1, self._settings.clip or torch.inf
        norm = nn.utils.get_total_norm(self._buckets.gradients) / scale
        if self._scale or self._settings.clip:
            self._buckets.flat.mul_((limit / (norm + 1e-6)).clamp(max=1) / scale)
        return ~norm.isfinite()

    def diverged(self) -> Tensor:
        """Return whether a forward pass of this step was non-finite on this rank."""
        return ~torch.stack(self._finite).all()

    def step(self, lr: float, non_finite: Tensor | bool = False, diverged: Tensor | bool = False) -> Tensor:
        """Apply the gradients, or undo the step if they are not finite, and return whether they were applied.

        The flags say whether `clip` and `diverged` were true on any rank.
        """
        self._finite, self.overflowed = [], self._flag(False)
        if self._frozen:
            return ~self._flag(non_finite)
        applied = self._apply(lr, self._flag(non_finite))
        self._buffers.save_or_restore(applied)
        if self._scale:
            self.overflowed = self._scale.update(applied, self._flag(diverged))
        return applied

    def abandon(self) -> None:
        """Undo the forward passes of an unfinished step. The engine is then fit to be saved, and no more."""
        self._buffers.restore()

    def close(self) -> None:
        """Remove the hooks from the network, and restore the allocator's settings."""
        if self._buckets:
            self._buckets.close()
        self._engine.destroy()
        if self._job.device.type == "cpu":
            keep_freed_memory(False)

    def _apply(self, lr: float, non_finite: Tensor) -> Tensor:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        if not self._buckets:  # the later ZeRO stages read their own verdict on the host
            self._engine.step()
            return self._flag(self._engine.was_step_applied())
        self._buckets.wait()
        self._buckets.lend_to_parameters()
        if self._settings.optimizer == "sgd" and self._settings.momentum and not self._optimizer.state:
            for parameter in self._parameters.values():  # a skipped first step would leave torch's unset
                self._optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        self._optimizer.found_inf = non_finite.float()  # type: ignore[attr-defined]  # as GradScaler does
        self._engine.step()
        return ~non_finite

    def _flag(self, value: Tensor | bool) -> Tensor:
        return value if isinstance(value, Tensor) else torch.full((), value, device=self._job.device)

    @contextmanager
    def main_statistics(self) -> Iterator[None]:
        """Between steps, give every rank rank 0's BatchNorm statistics, which are the ones saved."""
        for buffer in self._buffers.live if self._job.world_size > 1 else ():
            dist.broadcast(buffer, 0)
        try:
            yield
        finally:
            self._buffers.restore()

    def optimizer_state(self) -> dict[str, Tensor]:
        """Return the whole moments by parameter name on rank 0, at any ZeRO stage. All ranks call it."""
        any_state: dict[str, Tensor] = dict(ChainMap(*self._optimizer.state.values()))
        state = self._scale.state() if self._scale else {}
        if "step" in any_state:
            state["step"] = any_state["step"].cpu()
        for moment in MOMENTS[self._settings.optimizer]:
            for name, parameter in self._parameters.items() if moment in any_state else ():
                if self._settings.zero:
                    value = self._deepspeed.utils.safe_get_full_optimizer_state(parameter, moment)
                else:
                    value = self._optimizer.state[parameter].get(moment)
                if self._job.is_main and value is not None:
                    state[f"{moment}/{name}"] = value.cpu()
        return state

    def load_optimizer_state(self, state: dict[str, Tensor]) -> None:
        if self._scale:
            self._scale.load(state)
        state = {key: value for key, value in state.items() if key not in LOSS_SCALE_KEYS}
        if not state or (self._settings.optimizer == "sgd" and not self._settings.momentum):
            return
        # ZeRO's state can be set only once it exists, and a step with lr=0 makes it and moves no weight.
        for _ in range(self._settings.accumulate):
            self.backward(torch.stack([p.sum() for p in self._parameters.values()]).sum() * 0)
        self._apply(lr=0.0, non_finite=self._flag(False))
        self._finite = []
        for key, value in state.items():
            moment, _, name = key.partition("/")
            if moment == "step":
                for each in self._optimizer.state.values():
                    if "step" in each:  # Muon's matrices need none
                        each["step"].copy_(value)
            elif self._settings.zero:
                whole = value.to(self._job.device)
                self._deepspeed.utils.safe_set_full_optimizer_state(self._parameters[name], whole, moment)
            else:
                self._optimizer.state[self._parameters[name]][moment].copy_(value)


def _optimizer(parameters: list[nn.Parameter], settings: TrainSettings) -> torch.optim.Optimizer:
    common: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay, "fused": True}
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, momentum=settings.momentum, **common)
    kind = Muon if settings.optimizer == "muon" else torch.optim.AdamW
    return kind(parameters, betas=(settings.momentum, 0.999), **common)


def _initialize(
    model: nn.Module, optimizer: torch.optim.Optimizer, settings: TrainSettings, job: Job
) -> tuple[Any, Any]:
    """Start DeepSpeed, and return its module and its engine."""
    bucket = bucket_bytes(optimizer.param_groups[0]["params"]) // torch.float32.itemsize
    config = {
        "train_batch_size": settings.batch,
        "gradient_accumulation_steps": settings.accumulate,
        "gradient_clipping": settings.clip if settings.zero else 0.0,  # left out, it would be 1
        "zero_optimization": {
            "stage": settings.zero,
            "reduce_bucket_size": bucket,
            "overlap_comm": job.world_size > 1,
        },
        "communication_data_type": ZERO_COMMUNICATION[settings.reduce_dtype],
        "zero_allow_untested_optimizer": True,
        "timers": {"throughput": {"enabled": False}},  # it waits for the GPU twice in every micro-batch
        "log_level": "error",
    }
    deepspeed = import_deepspeed(job)
    # Its own copy of the group would cost a second communicator, with torch's ten minutes as its timeout.
    deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD
    model.to(memory_format=torch.contiguous_format)  # it can broadcast no other
    with _deepspeed_environment(job):
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return deepspeed, engine


def import_deepspeed(job: Job) -> Any:
    """Import DeepSpeed. A single rank gets a process group first, or DeepSpeed would look for MPI."""
    if not dist.is_initialized():
        backend = "nccl" if job.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    with _deepspeed_environment(job):
        import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # or it compiles a shared-memory collective for 40 s at each start
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # its calls
    return deepspeed


@contextmanager
def own_process_group(job: Job) -> Iterator[None]:
    """Destroy after the block the process group that a single rank was given in it."""
    had_group = dist.is_initialized()
    try:
        yield
    finally:
        if groups := sys.modules.get("deepspeed.utils.groups"):
            groups._WORLD_GROUP = None  # type: ignore[attr-defined]
        if dist.is_initialized() and not had_group:
            dist.destroy_process_group()


@contextmanager
def _deepspeed_environment(job: Job) -> Iterator[None]:
    """Set the variables that DeepSpeed reads as it starts, and restore the environment afterwards."""
    before = dict(os.environ)
    os.environ["DS_ACCELERATOR"] = job.device.type
    os.environ["LOCAL_RANK"] = str(job.device.index or 0)  # it takes this for the number of its GPU
    os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)  # which it would require to be the same
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
