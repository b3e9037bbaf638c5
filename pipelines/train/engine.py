"""DeepSpeed around a network: gradient averaging, ZeRO, precision, accumulation and clipping."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..runtime.job import Job
from ..runtime.precision import compute_dtype
from .settings import TrainSettings

MOMENTS = {"sgd": ("momentum_buffer",), "adamw": ("exp_avg", "exp_avg_sq")}


class Engine:
    """Call it like the network. A step is `train.accumulate` calls of `backward`, then `step`."""

    def __init__(self, network: nn.Module, settings: TrainSettings, job: Job) -> None:
        self._settings, self._job = settings, job
        self._parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self._optimizer = _optimizer(list(self._parameters.values()), settings)
        self._deepspeed = _import_deepspeed(job)
        self._engine, *_ = self._deepspeed.initialize(
            model=network, optimizer=self._optimizer, config=_config(settings, job)
        )
        self._buffers = _Backup(list(network.buffers()))

    def __call__(self, *inputs: Any) -> Any:
        return self._engine(*inputs)

    def backward(self, loss: Tensor) -> None:
        # A non-finite loss must reach the gradients, which decide for all ranks whether a step counts.
        self._engine.backward(loss * torch.where(loss.isfinite(), 1.0, torch.nan))
        if not self._engine.is_gradient_accumulation_boundary():
            self._engine.step()  # it only counts the micro-batch

    def step(self, lr: float) -> bool:
        """Apply the gradients. If they are not finite, undo the step on all ranks and return False."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        finite = True
        if not self._settings.zero:  # the later stages check and clip their shards themselves
            limit = self._settings.clip or torch.inf
            finite = bool(nn.utils.clip_grad_norm_(self._parameters.values(), limit).isfinite())
            if not finite:
                self._engine.zero_grad()
        self._engine.step()
        if finite and self._engine.was_step_applied():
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
        any_state: dict[str, Tensor] = next(iter(self._optimizer.state.values()), {})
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
        if not state:
            return
        # ZeRO's state can be set only once it exists, and a step at rate 0 makes it without moving a weight.
        for _ in range(self._settings.accumulate):
            self.backward(torch.stack([p.sum() for p in self._parameters.values()]).sum() * 0)
        self.step(lr=0.0)
        for key, value in state.items():
            moment, _, name = key.partition("/")
            if moment == "step":
                for each in self._optimizer.state.values():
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


def _optimizer(parameters: list[nn.Parameter], settings: TrainSettings) -> torch.optim.Optimizer:
    if settings.optimizer == "adamw":
        betas = settings.momentum, 0.999
        return torch.optim.AdamW(parameters, settings.lr, betas, weight_decay=settings.weight_decay)
    return torch.optim.SGD(parameters, settings.lr, settings.momentum, weight_decay=settings.weight_decay)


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
        },
    }


def _import_deepspeed(job: Job) -> Any:
    """Without a process group DeepSpeed would look for MPI, so a lone rank gets one of its own."""
    os.environ["DS_ACCELERATOR"] = job.device.type
    os.environ["LOCAL_RANK"] = str(job.device.index or 0)  # it takes this for the number of its GPU
    if not dist.is_initialized():
        backend = "nccl" if job.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # or it compiles a shared-memory collective for 40 s at each start
    return deepspeed
