"""Counts what a step of the head launches and sends, on a fake process group and the meta device."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import partial_fc
from support.heads import SV_AM

BATCH, DIM = 8, 512


class Census(TorchDispatchMode):
    """On the meta device any read by the host raises. Copies from the host would stall a GPU too."""

    def __init__(self):
        super().__init__()
        self.launches, self.collectives = Counter(), []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        tensors = list(filter(torch.is_tensor, tree_leaves(arguments)))
        assert not any(tensor.is_cpu and tensor.dim() for tensor in tensors), operation
        if operation.namespace == "c10d":
            self.collectives.append(max(tensor.nbytes for tensor in tensors))
        elif not operation.is_view and "empty" not in operation.__name__:
            self.launches[operation.__name__] += 1
        return operation(*arguments, **keywords or {})


def count(world_size, rows, rate, dtype=torch.bfloat16):
    """The launches and the collectives' bytes in a rank's second step. It needs a process of its own."""
    from triton.runtime.jit import JITFunction

    dist.init_process_group("fake", store=FakeStore(), rank=world_size - 1, world_size=world_size)
    try:
        options = {"compute_dtype": dtype, "device": "meta", "kernels": "triton", "workspace_mb": 1e5}
        head = partial_fc.PartialFC(rows * world_size, DIM, SV_AM, rate, **options)
        optimizer = partial_fc.SGD(head, lr=0.1, momentum=0.9)
        embeddings = torch.empty(BATCH, DIM, device="meta", requires_grad=True)
        labels = torch.empty(BATCH, dtype=torch.long, device="meta")
        for _ in range(2):
            with Census() as counted, pytest.MonkeyPatch.context() as patch:
                patch.setattr(
                    JITFunction, "run", lambda kernel, *_, **__: counted.launches.update([kernel.__name__])
                )
                head(embeddings, labels).backward()
                optimizer.step()
        return counted.launches, counted.collectives
    finally:
        dist.destroy_process_group()
