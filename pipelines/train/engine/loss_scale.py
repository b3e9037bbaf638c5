"""Dynamic loss scaling (Micikevicius et al. 2018), which keeps small gradients from vanishing in float16."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

FIRST, LEAST, MOST = 2.0**10, 1.0, 2.0**24
STEPS_TO_DOUBLE = 1000
KEYS = "loss_scale", "loss_scale_steps"


class LossScale:
    """It is applied where the gradient enters the network, so a head and its optimiser never see it."""

    def __init__(self) -> None:
        self.value, self._good_steps = FIRST, 0

    def attach(self, outputs: Any) -> Any:
        """The network's outputs in float32, whose gradients are scaled before they become float16."""
        return tree_map_only(Tensor, self._attach, outputs)

    def count_good_step(self) -> None:
        self._good_steps += 1
        if self._good_steps >= STEPS_TO_DOUBLE:
            self.value, self._good_steps = min(2 * self.value, MOST), 0

    def lower(self) -> bool:
        """After an overflow. False if it can go no lower, so that the gradients themselves are too large."""
        lowered = self.value > LEAST
        self.value, self._good_steps = max(self.value / 2, LEAST), 0
        return lowered

    def state(self) -> dict[str, Tensor]:
        return dict(zip(KEYS, map(torch.tensor, (self.value, self._good_steps)), strict=True))

    def load(self, state: dict[str, Tensor]) -> None:
        """A run that was not scaled so far starts afresh."""
        value, steps = (state.get(key, default) for key, default in zip(KEYS, (FIRST, 0), strict=True))
        self.value, self._good_steps = float(value), int(steps)

    def _attach(self, output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        output, scale = output.to(torch.float32, copy=True), self.value
        output.register_hook(lambda gradient: gradient * scale)
        return output
