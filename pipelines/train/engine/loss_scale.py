"""Dynamic loss scaling (Micikevicius et al. 2018), which keeps small gradients from vanishing in float16."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

INITIAL_SCALE, MIN_SCALE, MAX_SCALE = 2.0**10, 1.0, 2.0**24
GROWTH_INTERVAL = 1000
KEYS = "loss_scale", "loss_scale_steps"


class LossScale:
    """It is applied where the gradient enters the network, so a head and its optimiser never see it."""

    def __init__(self) -> None:
        self.value, self._good_steps = INITIAL_SCALE, 0

    def attach(self, outputs: Any) -> Any:
        """The network's outputs in float32, whose gradients are scaled before they become float16."""
        return tree_map_only(Tensor, self._attach, outputs)

    def count_good_step(self) -> None:
        self._good_steps += 1
        if self._good_steps >= GROWTH_INTERVAL:
            self.value, self._good_steps = min(2 * self.value, MAX_SCALE), 0

    def lower(self) -> bool:
        """After an overflow. False if it can go no lower, so that the gradients themselves are too large."""
        lowered = self.value > MIN_SCALE
        self.value, self._good_steps = max(self.value / 2, MIN_SCALE), 0
        return lowered

    def state(self) -> dict[str, Tensor]:
        return dict(zip(KEYS, map(torch.tensor, (self.value, self._good_steps)), strict=True))

    def load(self, state: dict[str, Tensor]) -> None:
        """A run that was not scaled so far starts at the initial scale."""
        value, steps = (
            state.get(key, default) for key, default in zip(KEYS, (INITIAL_SCALE, 0), strict=True)
        )
        self.value, self._good_steps = float(value), int(steps)

    def _attach(self, output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        output, scale = output.to(torch.float32, copy=True), self.value
        output.register_hook(lambda gradient: gradient * scale)
        return output
