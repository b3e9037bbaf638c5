"""DeepSpeed around a network: gradient averaging, ZeRO, precision, accumulation and clipping."""

import logging
import os
import warnings
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..backbones.block import recompute_blocks
from ..runtime.job import Job
from ..runtime.precision import compute_dtype
from .muon import Muon
from .settings import TrainSettings

log = logging.getLogger(__name__)

MOMENTS = {"sgd": ("momentum_buffer",), **dict.fromkeys(("adamw", "muon"), ("exp_avg", "exp_avg_sq"))}


class Engine:
    """Call it like the network. A step is `train.accumulate` calls of `backward`, `clip`, then `step`."""

    loss_scale: float | None = None
    """In float16 alone."""
    overflowed = False
    """The last step was skipped only because the loss scale was too high. The same on all ranks."""

    def __init__(self, network: nn.Module, settings: TrainSettings, job: Job) -> None:
        self._network, self._settings, self._job, self._frozen = network, settings, job, False
        if settings.recompute and not recompute_blocks(network):
            log.warning("train.recompute: this network has no blocks to compute again, so it has no effect.")
        if settings.compile:  # the module itself stays, so that its state keeps its names
            network.forward = torch.compile(network.forward, dynamic=False)
        self._parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self._optimizer = _optimizer(list(self._parameters.values()), settings)
        self._deepspeed = import_deepspeed(job)
        self._engine, *_ = self._deepspeed.initialize(
            model=network, optimizer=self._optimizer, config=_config(settings, job)
        )
        _inherit_timeout(self._engine.data_parallel_group, job.device)
        self._buffers = _Backup(list(network.buffers()))
        self._before_backward = _Backup(self._buffers.live if settings.recompute else [])
        self._frozen_losses: list[Tensor] = []

    def __call__(self, *inputs: Any) -> Any:
        with torch.set_grad_enabled(not self._frozen):
            return self._engine(*inputs)

    def freeze(self, frozen: bool) -> None:
        """Between steps. A frozen network is in evaluation mode, and steps change nothing of it."""
        if frozen != self._frozen:
            self._frozen = frozen
            self._network.train(not frozen)

    def backward(self, loss: Tensor) -> None:
        if self._frozen:
            (loss / self._settings.accumulate).backward()
            self._frozen_losses.append(loss.detach())
            return
        # Trouble on any rank must reach the gradients, which decide for all whether a step counts.
        # A running variance can overflow while the loss stays finite.
        statistics = [buffer for buffer in self._buffers.live if buffer.is_floating_point()]
        sound = loss.isfinite() & nn.utils.get_total_norm(statistics, 1).isfinite()
        self._before_backward.save()  # blocks that are computed again would count the batch twice
        self._engine.backward(loss * torch.where(sound, 1.0, torch.nan))
        self._before_backward.restore()
        if not self._engine.is_gradient_accumulation_boundary():
            self._engine.step()  # it only counts the micro-batch

    def clip(self) -> Tensor:
        """Clip the gradients, and return whether they are spoilt, without waiting for the device."""
        if self._frozen:
            losses, self._frozen_losses = self._frozen_losses, []
            return ~torch.stack(losses).sum().isfinite()
        if self._settings.zero:  # the later stages check and clip their shards in `step`
            return torch.zeros((), dtype=torch.bool, device=self._job.device)
        limit = self._settings.clip or torch.inf
        return ~nn.utils.clip_grad_norm_(self._parameters.values(), limit).isfinite()

    def step(self, lr: float, spoilt: bool = False) -> bool:
        """Apply the gradients. If they are not finite, undo the step on all ranks and return False."""
        if self._frozen:
            return not spoilt
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        if spoilt:
            self._engine.zero_grad()
        self._engine.step()
        if not spoilt and self._engine.was_step_applied():
            self._buffers.save()
            return True
        self._buffers.restore()
        return False

    @contextmanager
    def main_statistics(self) -> Iterator[None]:
        """Between steps, lend every rank the BatchNorm statistics of rank 0, which are the ones saved."""
        for buffer in self._buffers.live if self._job.world_size > 1 else ():
            dist.broadcast(buffer, 0)
        try:
            yield
        finally:
            self._buffers.restore()

    def optimizer_state(self) -> dict[str, Tensor]:
        """Whole moments by parameter name, whatever the ZeRO stage. All ranks call it; rank 0 gets them."""
        any_state: dict[str, Tensor] = dict(ChainMap(*self._optimizer.state.values()))
        state = {"step": any_state["step"].cpu()} if "step" in any_state else {}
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
        if not state or (self._settings.optimizer == "sgd" and not self._settings.momentum):
            return
        # ZeRO's state can be set only once it exists, and a step at rate 0 makes it without moving a weight.
        for _ in range(self._settings.accumulate):
            self.backward(torch.stack([p.sum() for p in self._parameters.values()]).sum() * 0)
        self.step(lr=0.0)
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


class _Backup:
    """A copy of the network's buffers as the last good step left them."""

    def __init__(self, live: list[Tensor]) -> None:
        self.live, self._saved = live, [buffer.clone() for buffer in live]

    def save(self) -> None:
        self._copy(self._saved, self.live)

    def restore(self) -> None:
        self._copy(self.live, self._saved)

    @staticmethod
    def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
        for dtype in {target.dtype for target in targets}:  # one GPU launch for each type
            to, of = ([tensor for tensor in side if tensor.dtype == dtype] for side in (targets, sources))
            torch._foreach_copy_(to, of)


def _inherit_timeout(group: dist.ProcessGroup, device: torch.device) -> None:
    """DeepSpeed's own group has torch's default, and NCCL would end a slow step after ten minutes."""
    c10d: Any = dist.distributed_c10d
    set_timeout = getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout  # its name in torch 2.11
    set_timeout(c10d._get_default_group()._get_backend(device).options._timeout, group)


def _optimizer(parameters: list[nn.Parameter], settings: TrainSettings) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, settings.lr, settings.momentum, weight_decay=settings.weight_decay)
    kind = Muon if settings.optimizer == "muon" else torch.optim.AdamW
    return kind(parameters, settings.lr, (settings.momentum, 0.999), weight_decay=settings.weight_decay)


def _config(settings: TrainSettings, job: Job) -> dict[str, Any]:
    return {
        "train_batch_size": settings.batch,
        "gradient_accumulation_steps": settings.accumulate,
        "gradient_clipping": settings.clip if settings.zero else 0.0,  # left out, it would be 1
        # The default buckets of 2 GB are sized for language models.
        "zero_optimization": {"stage": settings.zero, "reduce_bucket_size": 1 << 24},
        "zero_allow_untested_optimizer": True,
        # DeepSpeed's own bf16 mode narrows the weights, which BatchNorm cannot take.
        "torch_autocast": {
            "enabled": compute_dtype(settings.precision, job.device) == torch.bfloat16,
            "dtype": "bfloat16",
            "lower_precision_safe_modules": [],  # or ZeRO 1 and 2, unlike 0, would sum gradients in bfloat16
        },
        "timers": {"throughput": {"enabled": False}},  # it waits for the GPU twice in every micro-batch
        "log_level": "error",
    }


def import_deepspeed(job: Job) -> Any:
    """Without a process group DeepSpeed would look for MPI, so a lone rank gets one of its own."""
    os.environ["DS_ACCELERATOR"] = job.device.type
    os.environ["LOCAL_RANK"] = str(job.device.index or 0)  # it takes this for the number of its GPU
    os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)  # which it would require to be the same
    if not dist.is_initialized():
        backend = "nccl" if job.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # or it compiles a shared-memory collective for 40 s at each start
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # its calls
    return deepspeed
