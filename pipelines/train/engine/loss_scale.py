"""Dynamic loss scaling (Micikevicius et al. 2018), which keeps small gradients from vanishing in float16."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

INITIAL_SCALE, MIN_SCALE, MAX_SCALE = 2.0**10, 1.0, 2.0**24
GROWTH_INTERVAL = 1000
KEYS = "loss_scale", "loss_scale_steps"


class LossScale:
    """A loss scale that lives on the device, so that the host need not wait to learn of an overflow.

    It is applied where the gradient enters the network, so a head and its optimiser never see it.
    """

    value: Tensor
    _good_steps: Tensor

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.load({})

    def attach(self, outputs: Any) -> Any:
        """Return the network's outputs in float32, whose gradients are scaled before they become float16."""
        return tree_map_only(Tensor, self._attach, outputs)

    def update(self, applied: Tensor, diverged: Tensor) -> Tensor:
        """Follow a step, and return whether it was skipped only because the scale was too high.

        That is not so if its loss had `diverged`, or if the scale can go no lower.
        """
        value, overflowed = self.value, ~(applied | diverged)
        good_steps = self._good_steps + applied
        grows = applied & (good_steps >= GROWTH_INTERVAL)
        self.value = (value * torch.where(overflowed, 0.5, 1 + grows)).clamp(MIN_SCALE, MAX_SCALE)
        self._good_steps = good_steps.masked_fill(overflowed | grows, 0)
        return self.value < value

    def state(self) -> dict[str, Tensor]:
        return dict(zip(KEYS, (self.value.cpu(), self._good_steps.cpu()), strict=True))

    def load(self, state: dict[str, Tensor]) -> None:
        """Take the scale of a checkpoint. A run that was not scaled so far starts at the initial one."""
        self.value, self._good_steps = (
            state.get(key, torch.tensor(default)).to(self._device)
            for key, default in zip(KEYS, (INITIAL_SCALE, 0), strict=True)
        )

    def _attach(self, output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        output, scale = output.to(torch.float32, copy=True), self.value
        output.register_hook(lambda gradient: gradient * scale)
        return output
