"""Fused optimisers. They form each tile's weight gradient and apply it at once, so no dense one exists."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from . import lazy
from .head import PartialFC
from .kernels import AdamStep, Kernels, Lag, SgdStep, Tile
from .losses import require
from .rounding import RoundingKeys
from .tiles import Pending, weight_gradients
from .torch_kernels import write
from .workspace import new_table

Gradients = Iterator[tuple[Tile, Tensor]]


class FusedOptimizer(torch.optim.Optimizer):
    """The base of the optimisers that update a head tile by tile.

    Once one is made for a head, `backward` leaves its gradient here and not in `weight.grad`.
    """

    def __init__(self, head: PartialFC, defaults: dict[str, Any]) -> None:
        if not isinstance(head, PartialFC):
            raise TypeError(f"pass the PartialFC head itself, not {type(head).__name__}")
        for name, value in defaults.items():
            require(name == "betas" or value >= 0, f"{name} must be 0 or more", value)
        super().__init__([head.weight], defaults)
        self._head = head
        self._pending: list[Pending] = []
        self._loaded_since_step = False
        head.attach(self)

    @torch.no_grad()
    def step(self, grad_scale: Tensor | float | None = None, skip: Tensor | bool | None = None) -> None:  # type: ignore[override]
        """Apply the gradients of the `backward` calls since the last step, and drop them.

        Args:
            grad_scale: what the loss was multiplied by, as by a GradScaler. Gradients are divided by it.
            skip: if true, nothing is applied. It must be the same on all ranks. A tensor on a GPU is never
                read by the host, so then `head.steps` counts the step although no weight or state changes.
        """
        head = self._head
        if not head.is_attached(self):
            raise RuntimeError("this optimiser was detached, or a newer one has taken over its head")
        applied = None
        if isinstance(skip, Tensor) and not skip.is_cpu:
            applied, skip = skip.reshape(()) == 0, False
        if self._pending and not skip:
            gradients = weight_gradients(self._pending, 1.0 if grad_scale is None else grad_scale)
            kernels = self._pending[0].scores.context.kernels
            gradients = gradients if applied is None else _masked_unless(applied, gradients)
            self._update(kernels, gradients, head.rounding_keys(head.steps + 1), applied)
            torch.autograd.graph.increment_version(head.weight)  # Triton's writes are not counted
            head.end_step(applied)
            self._loaded_since_step = False
        self._drop_pending()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._drop_pending()
        super().zero_grad(set_to_none)

    def catch_up(self) -> None:
        """Bring every row of `head.weight` and of the state up to date in place, and drop pending gradients.

        It changes rounding, so a run that calls it does not match one that does not bit for bit.
        """
        self._drop_pending()

    def tables(self) -> list[Tensor]:
        """Return the head's weights and then this optimiser's moments, without copying or catching up."""
        return [self._head.weight.detach(), *(value for value in self._state.values() if value.dim() == 2)]

    def detach(self) -> None:
        """Catch up and release the head, so that one of torch's optimisers can take over."""
        if self._head.is_attached(self):
            self._head.attach(None)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a saved state in place. Unlike torch's, it leaves the counters and the ring their types."""
        state, saved = self._state, state_dict["state"].get(0, {})
        ours, theirs = ({name: tuple(value.shape) for name, value in s.items()} for s in (state, saved))
        if ours != theirs:
            raise ValueError(
                f"the saved state {theirs} is for another optimiser, shard or sampling than {ours}"
            )
        super().load_state_dict({**state_dict, "state": {}})
        self.state[self._head.weight] = {name: value.copy_(saved[name]) for name, value in state.items()}
        self._loaded_since_step = True
        self._drop_pending()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("this optimiser steps only the head: give other parameters their own")
        super().add_param_group(param_group)

    # The rest of the head's AttachedOptimizer.
    def record(self, pending: Pending) -> None:
        self._pending.append(pending)

    def lag(self) -> Lag | None:
        return None

    def before_weight_loads(self) -> None:
        """Apply the old rows' deferred updates, so that they do not reach the rows about to be loaded.

        A state that was loaded since the last step belongs to the new rows, and stays.
        """
        if not self._loaded_since_step:
            self.catch_up()

    def after_weight_moved(self) -> None:
        weight = self._head.weight
        for name, value in self._state.items():
            self._state[name] = value.to(weight.device, weight.dtype if value.dim() == 2 else value.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_head": self._head, "_pending": [], "_loaded_since_step": False}

    @property
    def _step_supports_amp_scaling(self) -> NoReturn:
        raise RuntimeError(
            "GradScaler is for the backbone. Step the head with step(grad_scale=..., skip=...)."
        )

    @property
    def _state(self) -> dict[str, Tensor]:
        return self.state[self._head.weight]

    def _new_table(self) -> Tensor:
        head = self._head
        return new_table(len(head.classes), head.dim, head.weight.dtype, head.weight.device)

    def _update(
        self, kernels: Kernels, gradients: Gradients, keys: RoundingKeys, applied: Tensor | None
    ) -> None:
        """Step the rows of each tile. If the device's flag `applied` is false, change nothing."""
        raise NotImplementedError

    def _drop_pending(self) -> None:
        """Forget the recorded gradients, and free their kept tiles."""
        if self._pending:
            self._head.drop_step()  # which does nothing after `end_step`
        for pending in self._pending:
            pending.scores.kept.clear()  # the caller's `loss` may keep the scores alive for another step
        self._pending.clear()


class SGD(FusedOptimizer):
    """torch.optim.SGD with momentum and weight decay, including what that does to unsampled rows.

    Those rows catch up when they are next sampled or read through `head.centers()`.
    """

    def __init__(self, head: PartialFC, lr: float, momentum: float = 0.0, weight_decay: float = 0.0) -> None:
        super().__init__(head, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        weight = head.weight
        self._state["momentum_buffer"] = self._new_table()
        if head.sample_rate < 1:
            self._state.update(
                last=weight.new_zeros(len(weight), dtype=torch.int32),
                ring=lazy.identity_ring(weight.device),
                clock=weight.new_zeros((), dtype=torch.int64),
            )

    @torch.no_grad()
    def catch_up(self) -> None:
        super().catch_up()
        if lag := self.lag():
            lazy.catch_up_all(self._head.weight, lag, self._head.rounding_keys(self._head.steps))

    def lag(self) -> Lag | None:
        state = self._state
        if "ring" not in state:
            return None
        return Lag(state["momentum_buffer"], state["last"], state["ring"], state["clock"])

    def _update(
        self, kernels: Kernels, gradients: Gradients, keys: RoundingKeys, applied: Tensor | None
    ) -> None:
        group, weight, lag = self.param_groups[0], self._head.weight.detach(), self.lag()
        options = float(group["lr"]), group["momentum"], group["weight_decay"]
        step = SgdStep(weight, self._state["momentum_buffer"], lag, keys, *options)
        stamp = (lag.clock + 1).int() if lag else None
        for tile, unit_grad in gradients:
            kernels.sgd(step, tile, unit_grad)
            if lag and stamp is not None:
                write(lag.last, tile, stamp.expand(tile.size))
        if lag:
            lazy.advance_ring(lag, step, applied)
            lazy.sweep(kernels, weight, lag, keys, applied)


class AdamW(FusedOptimizer):
    """torch.optim.AdamW for each row, over the steps in which that row is sampled.

    An unsampled row does not move or decay, its moments stay, and its bias correction does not count the
    step. At a sample rate of 1 that is torch.optim.AdamW.
    """

    def __init__(
        self,
        head: PartialFC,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        require(all(0 <= beta < 1 for beta in betas), "betas must be from 0 to below 1", betas)
        super().__init__(head, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self._state.update(
            exp_avg=self._new_table(),
            exp_avg_sq=self._new_table(),
            row_steps=head.weight.new_zeros(len(head.weight), dtype=torch.int32),
        )

    def _update(
        self, kernels: Kernels, gradients: Gradients, keys: RoundingKeys, applied: Tensor | None
    ) -> None:
        group, weight, state = self.param_groups[0], self._head.weight.detach(), self._state
        options = float(group["lr"]), *group["betas"], group["eps"], group["weight_decay"]
        step = AdamStep(weight, state["exp_avg"], state["exp_avg_sq"], state["row_steps"], keys, *options)
        for tile, unit_grad in gradients:
            kernels.adamw(step, tile, unit_grad)
            write(step.row_steps, tile, step.row_steps[tile.rows] + 1)


def _masked_unless(applied: Tensor, gradients: Gradients) -> Gradients:
    """Yield the same tiles, with no active row unless `applied`."""
    for tile, unit_grad in gradients:
        active = applied.repeat(tile.size) if tile.active is None else tile.active & applied
        yield tile._replace(ids=tile.row_ids(applied.device), active=active), unit_grad
