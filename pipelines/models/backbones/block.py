"""A backbone's repeated block, which is the unit of activation (gradient) checkpointing."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    recomputes = False

    def compute(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        if self.recomputes and torch.is_grad_enabled():
            return checkpoint(self.compute, inputs, use_reentrant=False)
        return self.compute(inputs)


def recompute_blocks(network: nn.Module) -> bool:
    """Turn activation checkpointing on, and return whether the network has any block for it.

    BatchNorm then counts each batch a second time in the backward pass, which the caller must undo.
    """
    blocks = [module for module in network.modules() if isinstance(module, Block)]
    for block in blocks:
        block.recomputes = True
    return bool(blocks)
