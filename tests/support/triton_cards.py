"""Compiles the head's Triton kernels as a GPU would have them, without one."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import partial_fc
from support.heads import SV_AM


@contextmanager
def card(capability):
    """Triton specialises and compiles each launch as it would on such a card. Yields what it compiled."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm_{capability}",  # the key of each kernel's cache
        get_current_stream=lambda device: 0,
    )
    compiled, run = set(), JITFunction.run

    def warm_up(kernel, *arguments, warmup, **options):
        compiled.add(run(kernel, *arguments, warmup=True, **options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", driver)
        patch.setattr(JITFunction, "run", warm_up)
        yield compiled


def stepper(classes, rate, dtype, loss=SV_AM, optimizer_class=partial_fc.SGD, state_dtype=None):
    head = partial_fc.PartialFC(
        classes,
        512,
        loss,
        rate,
        compute_dtype=dtype,
        state_dtype=state_dtype,
        device="meta",
        kernels="triton",
    )
    optimizer = optimizer_class(head, lr=0.1)

    def step(micro_batches=1):
        for _ in range(micro_batches):
            embeddings = torch.empty(1000, 512, device="meta", requires_grad=True)
            head(embeddings, torch.empty(1000, dtype=torch.long, device="meta")).backward()
        optimizer.step()

    return step
